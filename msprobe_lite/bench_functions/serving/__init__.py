"""References for the fused operators of inference servers."""
