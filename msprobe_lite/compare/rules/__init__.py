"""The rules that decide whether an output is correct. `table.py` lists them in order."""
