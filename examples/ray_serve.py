"""Replicas of the server behind Ray Serve, on one machine or on a cluster.

serve run examples.ray_serve:build model=HuggingFaceTB/SmolLM2-135M-Instruct replicas=2
"""

import os

from ray import serve

import quantlane as ql
from quantlane.server import create_app


# Ray's default concurrency limit is too low to fill a batch.
@serve.deployment(max_ongoing_requests=64)
@serve.ingress()
class Replica:
    def __init__(self, name, device, thread_count):
        ql.set_num_threads(thread_count)
        self.name = name
        self.model = ql.load_model(name, device)
        self.model.warm_up()

    def __serve_build_asgi_app__(self):
        return create_app({self.name: self.model}, os.environ.get("QUANTLANE_API_KEY"))


def build(arguments):
    """Build the deployment. Each replica reserves `threads` cores, and a GPU unless on the CPU.

    `model` must be available on every node.
    """
    device = arguments.get("device", "cpu")
    thread_count = int(arguments.get("threads", 1))
    return Replica.options(
        num_replicas=int(arguments.get("replicas", 2)),
        ray_actor_options={"num_cpus": thread_count, "num_gpus": int(device != "cpu")},
    ).bind(arguments["model"], device, thread_count)
