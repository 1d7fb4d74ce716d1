"""Targets: what each runtime accepts, read from the files in data/ or from a file of the user."""
