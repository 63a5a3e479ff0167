"""A run, from its keys to its finished folder."""
