"""Export a finished run as an ONNX model, which predicts from raw columns without this package.

`writing` is the entry point, and `model` assembles the graph and its outputs. `columns` encodes a
table's columns, `networks` translates the built-in networks, and `graph` wraps the `onnx` package.
"""
