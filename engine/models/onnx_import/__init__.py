"""Reads ONNX files into graphs, and checks each against ONNX Runtime."""
