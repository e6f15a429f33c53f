"""Other libraries' interfaces, translated onto ours, so that a script changes only its import."""
