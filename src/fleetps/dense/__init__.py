"""A worker's dense parameters: their flat copy, the user's edits, and their precision."""
