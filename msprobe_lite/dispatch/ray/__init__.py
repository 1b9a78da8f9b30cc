"""Runs the workers as actors on a Ray cluster. Only a server with `--ray` imports Ray."""
