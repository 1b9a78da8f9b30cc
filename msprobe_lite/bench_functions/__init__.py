"""Computes the operators that stock torch cannot run in fp64 on every device, as plain mathematics.

Each file holds one family. operators/definitions/ says which function is the reference of which operator.
"""
