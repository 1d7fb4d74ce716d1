"""The facade for passes and rules: all that they may use of the engine, so that the engine can change behind it."""
