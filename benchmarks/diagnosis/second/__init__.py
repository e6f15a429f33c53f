"""More programs that the rules were tuned on, written apart from the first."""
