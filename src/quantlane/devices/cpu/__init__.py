"""The CPU backend: an LLVM JIT compiler and a thread pool."""
