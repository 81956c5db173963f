"""The kernels that a program calls."""
