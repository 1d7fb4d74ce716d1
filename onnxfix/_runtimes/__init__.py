"""Real runtimes: how they are reached, and how their answers are judged."""
