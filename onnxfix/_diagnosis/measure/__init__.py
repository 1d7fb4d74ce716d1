"""`onnxfix measure`: try the forms of every operator in a real runtime, and describe what it gets wrong."""
