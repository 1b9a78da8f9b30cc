"""Implements the simulated device's own kernels.

They work tile by tile in fp32, round once, and share no code with the references.
"""
