"""Rules that serve many operators alike: the same node with other operands, ranks or types, or its own definition."""
