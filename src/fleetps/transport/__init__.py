"""Moves messages between processes, over ZeroMQ and shared memory."""
