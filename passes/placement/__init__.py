"""Keeping nodes on a target's accelerator."""
