"""The files that every later release must open: checkpoints and exported models."""
