"""A worker's side of saving and loading checkpoints, and of exporting a model."""
