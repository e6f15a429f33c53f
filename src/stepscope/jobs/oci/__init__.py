"""OCI Data Science jobs, through the plain SDK."""
