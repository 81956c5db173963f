"""LLVM primitives, and the compilation of kernels."""
