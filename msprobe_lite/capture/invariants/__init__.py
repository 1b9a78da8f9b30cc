"""Checks what holds in every healthy run, whatever its kernels compute. `monitor.py` drives the other modules."""
