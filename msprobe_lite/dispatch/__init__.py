"""Keeps calls in a spool on disk, and hands them to worker processes on this host or on a Ray cluster.

It knows nothing about operators: the function that checks a call is an argument.
"""
