"""Starts one Ray node that talks to loopback alone, prints its cluster's address, and ends with its standard input."""

import json
import os
import sys

# Without the first, Ray finds its own address by way of a public one, and listens on every interface.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}

from ray._private.node import Node
from ray._private.parameter import RayParams


class QuietNode(Node):
    def start_api_server(self, **_):
        """Even with the dashboard and usage statistics off, it asks cloud metadata addresses and reports to ray.io."""


settings = json.loads(sys.argv[1])
parameters = RayParams(
    include_dashboard=False, include_log_monitor=False, no_monitor=True, object_store_memory=200 << 20, **settings
)
node = QuietNode(parameters, head="gcs_address" not in settings)
print(node.gcs_address, flush=True)
sys.stdin.read()
