"""Every boundary between two versions of an operator: unchanged, or crossed by a rule."""
