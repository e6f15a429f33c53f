"""Jobs and checks on a Ray cluster."""
