"""Slices the operators that also exchange data between ranks."""
