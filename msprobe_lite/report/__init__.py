"""Stores the results of a run, and presents them.

`RunWriter` writes the SQLite `store`, and the `csv` files beside it. Everything else reads the store: the terminal
table, the `html` page, the exports for scripts, and `diff`. Nothing here imports torch.
"""
