"""Rules for operators on quantized tensors."""
