"""Ways to spell an operator with others, by family of operators. Any module here is found by listing."""
