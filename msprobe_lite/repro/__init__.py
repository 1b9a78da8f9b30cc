"""Turns a wrong call of a run into a script that shows the fault with nothing but torch.

`command.reproduce` is the entry point. `evidence` finds the call, `build` works out what the script must test, `trials`
and `shrink` make the call smaller on the device, and `script` writes it.
"""
