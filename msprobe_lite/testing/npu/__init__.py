"""A device of type `npu` that computes on the CPU, with torch_npu's operators and habits."""
