"""Computes the fused operators that also exchange data between ranks."""
