"""What only attention needs: slices by token, and the recovery of its dropout mask."""
