"""Running a model, and comparing its outputs with the right ones."""
