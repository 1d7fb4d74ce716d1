"""The command line. It imports the engine only once it has work for it."""
