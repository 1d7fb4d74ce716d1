"""Rules for control flow and sequences."""
