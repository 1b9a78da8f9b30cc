"""Tries an operator without a model: generated inputs, a verdict for each, and timing. It is handed a judge."""
