"""The built-in backends. They are reached through entry points, and never import each other."""
