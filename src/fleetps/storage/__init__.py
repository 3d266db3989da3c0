"""A shard's tables. This package knows no socket, no clock and no waiting."""
