"""Copies the tensors of a call to the host, whole or in slices. `call.CallSnapshot` is the entry point."""
