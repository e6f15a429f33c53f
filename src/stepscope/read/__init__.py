"""The reading side: from the files below a logdir to runs, records and frames."""
