"""A Ray training job with a worker of each kind. It refers to msprobe_lite only in the hook's name.

Each kind of worker has an activation of its own, by which its rows can be recognised.
"""

import json
import os
import sys
import threading

import ray

STEPS = 3


class Training:
    def __init__(self, activation):
        import torch

        self.model = torch.nn.Sequential(torch.nn.Linear(4, 4), getattr(torch.nn, activation)())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.batch = torch.ones(2, 4)

    def step(self):
        self.model(self.batch).sum().backward()
        self.optimizer.step()
        return threading.get_ident()

    def train(self):
        for _ in range(STEPS):
            self.step()

    def pid(self):
        return os.getpid()

    def role(self):
        return os.environ.get("MSPROBE_ROLE")


@ray.remote(num_cpus=0, concurrency_groups={"left": 1, "right": 1})
class Threaded(Training):
    """Its steps change threads, and the last ones run on a thread that is not Ray's."""

    def train_in_own_thread(self):
        thread = threading.Thread(target=self.train)
        thread.start()
        thread.join()


@ray.remote(num_cpus=0)
class Rollout(Training):
    async def answer(self):
        import torch

        with torch.inference_mode():
            self.model(self.batch)

    async def stream(self):
        for _ in range(STEPS - 1):
            yield self.step()


@ray.remote(num_cpus=0)
class Trainer(Training):
    def die(self):
        self.step()
        os.kill(os.getpid(), 9)


@ray.remote(num_cpus=0)
def task():
    Training("Softplus").train()


@ray.remote(num_cpus=0)
class Idle:
    def state(self):
        return "torch" in sys.modules, [thread.name for thread in threading.enumerate() if "msprobe" in thread.name]


address, server = sys.argv[1:]
options = {"MSPROBE_SERVER": server, "MSPROBE_SAMPLE": "all"}
ray.init(address, runtime_env={"worker_process_setup_hook": "msprobe_lite.ray_hook", "env_vars": options})
threaded, rollout, idle = Threaded.remote("Tanh"), Rollout.remote("Sigmoid"), Idle.remote()
crashing = Trainer.options(runtime_env={"env_vars": {"MSPROBE_RUN": "crashing", "MSPROBE_ROLE": "own"}}).remote("SiLU")
roles = ray.get([actor.role.remote() for actor in (threaded, rollout, crashing)])
threads = [ray.get(threaded.step.options(concurrency_group=group).remote()) for group in ("left", "right", "left")]
ray.get([threaded.train_in_own_thread.remote(), task.remote(), *rollout.stream.remote()])
ray.get(rollout.answer.remote())
ray.wait([crashing.die.remote()])
pids = ray.get([actor.pid.remote() for actor in (threaded, rollout)])
print(json.dumps({"roles": roles, "threads": len(set(threads)), "idle": ray.get(idle.state.remote()), "pids": pids}))
ray.shutdown()  # which kills the actors
