"""Export a model to ONNX and to additional deployment formats."""
