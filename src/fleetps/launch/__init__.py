"""Finds out who this process is in its job, and finds or starts the servers."""
