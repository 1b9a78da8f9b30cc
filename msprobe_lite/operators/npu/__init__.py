"""Describes where an NPU differs from stock torch by design, and how its fused operators are often misused."""
