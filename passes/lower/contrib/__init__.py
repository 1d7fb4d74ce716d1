"""Rules for operators outside today's standard: onnxruntime's, TensorFlow's, and those that ONNX retired."""
