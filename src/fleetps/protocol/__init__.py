"""What workers and servers must agree on. Nothing here does I/O or imports torch."""
