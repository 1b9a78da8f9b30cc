"""Translates upstream's `config.json` into our options."""
