"""The intermediate representation: the graph, its validation and its file formats. Imports neither torch nor Numba."""
