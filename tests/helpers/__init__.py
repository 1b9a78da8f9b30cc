"""Holds the code that several test files share."""
