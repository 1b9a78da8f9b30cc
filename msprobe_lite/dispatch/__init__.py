"""The spool, and the worker processes that take calls from it. It is handed the function that judges them."""
