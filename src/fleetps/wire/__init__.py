"""What workers and servers must agree on. Nothing here imports torch or opens a socket."""
