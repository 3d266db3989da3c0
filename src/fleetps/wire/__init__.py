"""Only the paths by which users' pickles name classes. The classes are defined elsewhere."""
