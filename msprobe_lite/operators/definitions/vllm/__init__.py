"""Defines the kernels that vLLM itself registers under `_C`, with the schemas of its CPU build."""
