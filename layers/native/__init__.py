"""Compiles a graph to a C library that holds the engine's kernels, and loads such a library with NumPy alone."""
