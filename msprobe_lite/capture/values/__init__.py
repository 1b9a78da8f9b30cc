"""Samples of each module's weights, inputs, outputs and gradients, for `diff --values`."""
