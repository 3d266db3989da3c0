"""Loads an exported model into a process that has no job and no server."""
