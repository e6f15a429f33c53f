"""Looking into what a profiler recorded."""
