"""A worker's part in a job: wrapping optimizers, stepping them, and meeting other workers."""
