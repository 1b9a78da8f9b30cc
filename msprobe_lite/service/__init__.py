"""Receives calls from clients or recordings, has workers check them, and writes the reports.

`core.ServerCore` builds the parts and shows the path of a call. `server` adds the network, and `offline` feeds it
files instead. Only the worker processes load torch.
"""
