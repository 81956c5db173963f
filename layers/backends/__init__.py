"""The external engines, ONNX Runtime and OpenVINO. Each library is imported on its first use."""
