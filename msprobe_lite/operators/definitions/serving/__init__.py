"""Defines the attention, cache, rotary and delta-rule operators of inference servers."""
