"""Lowers a torch module to a graph: tracing, fusion, int8 calibration, and the fallback to ONNX Runtime."""
