"""Runs a graph on the CPU. Needs NumPy, Numba and safetensors, and never imports torch."""
