"""Rules for arithmetic, logic, products and reductions."""
