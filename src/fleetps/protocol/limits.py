"""The limits and deadlines that workers and servers both keep."""

PEER_TIMEOUT_S = 30 * 60.0  # A worker waits this long for a live one, which may be evaluating.
HEARTBEAT_MS, HEARTBEAT_TIMEOUT_MS = 5_000, 60_000
MAX_WORKERS = 65_536
MAX_SERVERS = MAX_SHARDS = 512
MAX_TABLES = 16_384
MAX_OPEN_REQUESTS = 256  # For each worker. It is well below the 1,000 messages of a socket's queue.
MAX_MESSAGE_BYTES = 16 << 30
