"""Checks Triton launches against their own source, which a separate process runs in Triton's interpreter."""
