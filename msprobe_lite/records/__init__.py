"""Defines the data that the training host and the checking host exchange: calls, results and summaries.

`codec` turns them into bytes. Only `call`, `tree` and `codec.call` import torch.
"""
