"""Chooses the steps that are checked, and the calls of those steps that are captured."""
