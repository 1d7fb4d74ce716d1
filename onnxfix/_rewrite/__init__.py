"""Rewriting: the builder, the registry of rules, the legalization driver, and the rewriter that passes use."""
