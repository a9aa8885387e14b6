"""What every backend shares at run time: the public methods, dispatch, caches and the registry."""
