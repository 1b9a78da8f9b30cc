"""Serves `/metrics` and `/health` over plain HTTP."""
