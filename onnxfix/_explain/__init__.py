"""From an error message to its cause and cure. Nothing here imports onnx, so it answers at once."""
