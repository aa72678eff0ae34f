"""Tokenizers for the vocabularies in GGUF files."""
