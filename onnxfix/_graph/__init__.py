"""The immutable graph that passes read and return, and what can be inferred about it."""
