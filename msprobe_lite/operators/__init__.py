"""What we know about each operator. An operator is named as in `aten.add_.Tensor`."""
