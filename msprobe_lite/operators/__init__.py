"""Holds everything that is known about each operator. `registry.lookup(op)` returns it as one `OpSpec`."""
