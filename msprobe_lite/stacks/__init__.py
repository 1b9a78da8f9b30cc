"""Connects the check to the programs that users start: vLLM, sglang, and whatever calls `PrecisionDebugger`."""
