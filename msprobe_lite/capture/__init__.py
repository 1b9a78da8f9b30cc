"""Watches a training process, and turns the operator calls that it samples into `Call`s."""
