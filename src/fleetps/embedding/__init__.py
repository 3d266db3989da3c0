"""Lookups and their gradients, over any source of rows. This package knows no job."""
