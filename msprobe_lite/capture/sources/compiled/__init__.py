"""Checks each graph of `torch.compile` against the same graph run eagerly, whatever the backend is."""
