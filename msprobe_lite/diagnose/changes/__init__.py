"""Makes the changes of the experiments in the user's processes."""
