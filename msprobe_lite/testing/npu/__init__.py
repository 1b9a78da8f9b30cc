"""Simulates a device of type `npu` on the CPU, with torch_npu's operators and behavior."""
