"""References for the kernels that vLLM itself registers under `_C`."""
