"""Checks that run on the device under test and need no reference: NaNs, non-finite gradients and determinism."""
