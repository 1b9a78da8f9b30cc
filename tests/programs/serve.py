"""Starts a worker as vLLM does, has it serve some batches, and then ends as vLLM does: `serve.py fork|spawn`."""

import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))


def work(done):
    from helpers import mini_server

    from msprobe_lite.stacks.plugins import register_vllm

    module = sys.modules["vllm.v1.worker.worker_base"] = mini_server.worker_base_module(register_vllm)
    wrapper = mini_server.start_worker(module)
    for counts in [(5,), *[(1,)] * 12]:
        mini_server.serve(wrapper, *counts)
    done.send(None)
    time.sleep(300)


if __name__ == "__main__":
    processes = multiprocessing.get_context(sys.argv[1])
    reader, writer = processes.Pipe(duplex=False)
    if sys.argv[1] == "fork":
        import torch  # noqa: F401 (the worker inherits an attachment)
    (worker := processes.Process(target=work, args=(writer,))).start()
    writer.close()
    reader.recv()
    worker.kill()
    os.kill(os.getpid(), signal.SIGTERM)
