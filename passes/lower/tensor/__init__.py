"""Rules for operators that pick, move or convert elements."""
