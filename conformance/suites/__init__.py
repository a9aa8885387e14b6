"""The cases. Each module has a generator, `cases`, and `catalogue` lists the modules."""
