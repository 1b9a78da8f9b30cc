"""Computes the operators of a mixture of experts."""
