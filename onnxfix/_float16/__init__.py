"""Run a model as a float16 runtime would, beside the same model in float32. onnxruntime's CPU cannot do that."""
