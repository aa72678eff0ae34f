"""The CPU backend of the kernel language: LLVM IR and the primitives of each instruction set."""
