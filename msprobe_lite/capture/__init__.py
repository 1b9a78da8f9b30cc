"""Observes a training process, and turns the kernel calls that it samples into `Call` records.

The controller decides which steps are checked. In those, each source shows the calls that it sees to the one pipeline,
which filters, samples, copies and sends them.
"""
