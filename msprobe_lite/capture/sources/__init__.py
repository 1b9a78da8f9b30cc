"""Finds kernel calls and shows them to the pipeline. Each source is one way of seeing them."""
