"""Tries msprobe_lite on a device, and the device's kernels against their references.

`supervisor.run_selftest` is the entry point. It starts `worker`, which runs `features` and `kernels`, and replaces a
worker that crashes or hangs. `report` turns the results into a table and a file.
"""
