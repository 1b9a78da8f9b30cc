"""Checks the replays of `CUDAGraph` and `NPUGraph` against the calls that were noted during their capture."""
