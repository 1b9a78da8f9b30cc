"""Slicing rules for the operators of inference servers. Of a cache, a slice holds only what it addresses."""
