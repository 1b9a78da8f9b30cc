"""Takes a few numbers from every step, for `diff --values` and for the check that the gradients are finite."""
