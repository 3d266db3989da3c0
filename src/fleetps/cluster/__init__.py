"""Who this process is in its job, and where the servers are."""
