"""The parameter server. It imports only `wire` and the native tables, never torch."""
