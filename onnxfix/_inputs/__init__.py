"""Inputs to run a model on: the user's own, made-up ones, and the values that its inner tensors take."""
