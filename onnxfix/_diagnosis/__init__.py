"""Find what a real runtime gets wrong, and state it as restrictions: for one model, or for all operators."""
