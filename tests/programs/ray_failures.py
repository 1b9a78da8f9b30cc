"""A Ray job in which one actor has a bad setting, and another actor's device fails as its task ends."""

import json
import sys

import ray


class Computing:
    def compute(self):
        import torch

        return torch.ones(2).exp().tolist()


@ray.remote(num_cpus=0)
class Misconfigured(Computing):
    pass


@ray.remote(num_cpus=0)
class Healthy(Computing):
    def fail_at_the_next_flush(self):
        from msprobe_lite.session.attach import current_attachment

        collectives = current_attachment().controller._dispatcher._collectives

        def flush():
            del collectives.flush  # an NPU's task queue raises only once
            raise RuntimeError("The Inner error is reported as above. The operator is called asynchronously")

        collectives.flush = flush

    def close(self):
        from msprobe_lite.session.attach import current_attachment

        current_attachment().close()
        summary = current_attachment().summary
        gaps = [gap.description for gap in summary.open_gaps]
        return {"ok": summary.ok, "errors": summary.errors, "faults": summary.tally.capture_faults, "gaps": gaps}


address, server, certs, variable, value = sys.argv[1:]
options = {"MSPROBE_SERVER": server, "MSPROBE_TLS": certs}
ray.init(address, runtime_env={"worker_process_setup_hook": "msprobe_lite.ray_hook", "env_vars": options})
misconfigured, healthy = Misconfigured.options(runtime_env={"env_vars": {variable: value}}).remote(), Healthy.remote()
assert ray.get(misconfigured.compute.remote()) == ray.get(healthy.compute.remote())
failure = ""
try:
    ray.get(healthy.fail_at_the_next_flush.remote())
except RuntimeError as error:
    failure = str(error)
print(json.dumps(ray.get(healthy.close.remote()) | {"device failure": failure}))
ray.shutdown()
