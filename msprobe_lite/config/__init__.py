"""Declares every option once, and reads options from arguments, the environment and files. It loads no torch."""
