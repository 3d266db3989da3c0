"""A shard's copies on several servers, and how they change places. None of it has a socket.

`cluster` follows the map, by which `copies` gives each shard a `Primary` or a `Backup`. A primary
sends its backups a log of what it has applied, and `copying` makes a new backup meanwhile.
"""
