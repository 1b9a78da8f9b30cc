"""A judge for the pool's tests. It has a file of its own so that workers start without torch."""

import ctypes
import os
import time

from msprobe_lite.records.origin import Origin
from msprobe_lite.records.result import Result, Status


def scripted_judge(device):
    if device == "broken":
        raise ValueError("no such device")

    def judge(body):
        order, _, path = body.decode().partition(" ")
        if order == "crash":
            os.kill(os.getpid(), 9)
        if order == "crash-once" and not os.path.exists(path):
            open(path, "x").close()
            os.kill(os.getpid(), 9)
        if order == "hang":
            if path:
                with open(path, "x") as file:
                    print(os.getpid(), file=file)
            ctypes.PyDLL(None).sleep(1000)  # with the GIL held
        if order == "hoard":
            bytearray(1 << 60)
        while order == "wait" and not os.path.exists(path):
            time.sleep(0.01)
        return Result(device, Origin(), Status.PASS, str(os.getpid()))

    return judge
