"""Reads upstream's `dump.json` files, and turns their records into calls."""
