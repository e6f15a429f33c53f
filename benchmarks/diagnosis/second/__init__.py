"""Programs written without sight of the rules or of their findings. They are model-labelled."""
