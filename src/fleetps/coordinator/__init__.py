"""What is decided once for a whole job: its members, its model, and its collectives.

Every shard keeps a copy of the membership and the registry, because it must know whom a step waits
for and what a checkpoint holds. Only the shard `placement.COORDINATOR` picks the worker that sets
the initial values, combines a collective's numbers, and lets a save or a load begin.
"""
