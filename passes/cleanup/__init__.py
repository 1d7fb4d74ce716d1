"""Passes that remove or precompute nodes."""
