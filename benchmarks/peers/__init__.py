"""Bindings to ggml and llama.cpp, used as benchmark baselines and as test references."""
