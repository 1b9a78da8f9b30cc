"""Implements `msprobe-lite check`, which checks recordings and mindstudio-probe dumps without a network."""
