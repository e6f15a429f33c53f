"""Where runs are kept: turning a URI into something that can be listed and read."""
