"""Computes the operators that quantise tensors, or that take quantised ones."""
