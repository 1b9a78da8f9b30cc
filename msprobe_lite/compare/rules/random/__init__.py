"""Checks random operators, whose outputs have a distribution in place of expected values."""
