"""Compiles a graph to a table of kernel calls."""
