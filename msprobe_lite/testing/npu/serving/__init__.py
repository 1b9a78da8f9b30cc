"""Serves two small models on the simulated NPU, with the calls, wrappers and graphs that vllm-ascend has on A2 and A3.

`runner.ModelRunner` is the entry point. The modules define operators, so import them only after `simulate_npu`.
"""
