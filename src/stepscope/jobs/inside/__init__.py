"""What runs on the machines of a job: ``bootstrap``, then ``node``, then the entry point."""
