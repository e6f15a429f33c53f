"""Three real training runs of a small language model: one healthy, two with a common mistake."""
