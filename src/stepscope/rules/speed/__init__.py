"""Rules about a job's speed and memory. None is ever critical, so none stops a job by default."""
