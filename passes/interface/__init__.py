"""Passes about a model's inputs, outputs and file, and not about what its nodes compute."""
