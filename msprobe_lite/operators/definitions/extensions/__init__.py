"""Defines the functions of compiled extensions that have a built-in reference, each as calls of operators."""
