"""A finished run as an ONNX model, which predicts from raw columns without this package."""
