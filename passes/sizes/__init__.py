"""Passes for targets that limit how the size of a tensor is computed."""
