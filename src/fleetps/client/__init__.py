"""A worker's requests: routing them to shards, sending them again, and waiting for replies."""
