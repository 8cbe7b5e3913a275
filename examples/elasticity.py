"""Disturb a run, and see that its weights do not change.

    python examples/elasticity.py

Starts a Ray cluster of several nodes on this machine and trains a small GPT on it. While that runs, it kills a
worker, adds a node and takes a node away. Then it trains again on one undisturbed worker, and compares.
"""

import hashlib
import logging
import os
import queue
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress

os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps the cluster on 127.0.0.1

import ray
from ray.cluster_utils import Cluster

from elastic_fsdp import Config, ElasticTrainer, load_full
from elastic_fsdp.errors import Stopped
from elastic_fsdp.recipes import gpt

RECIPE = gpt(layers=1, width=32, seq_len=32, dropout=0.1)
SETTINGS = {"device": "cpu", "global_batch": 12, "micro_batch": 2, "max_grad_norm": 1.0}
BEGAN = time.time()


def say(text):
    print(f"{time.time() - BEGAN:6.1f} s  {text}", file=sys.__stdout__, flush=True)


def weights_hash(run):
    weights = load_full(run)["model"]
    return hashlib.sha256(b"".join(weights[name].numpy().tobytes() for name in sorted(weights))).hexdigest()


class Timeline:
    """Prints the driver's events as they happen, and lets the story wait for them."""

    def __init__(self):
        self.events, self.last_step = queue.Queue(), None

    def __call__(self, event):
        if event.kind == "step":
            if event.data["first"] and self.last_step:
                say(f"training again, {event.time - self.last_step:.1f} s after the step before")
            self.last_step = event.time
        elif event.message:
            say(event.message)
        self.events.put(event)

    def wait(self, kind, **data):
        while True:
            event = self.events.get(timeout=300)
            if event.kind == kind and data.items() <= event.data.items():
                return event.data


def disturb(cluster, nodes, timeline):
    first = timeline.wait("ready")
    timeline.wait("ready")  # the standby
    say(">>> killing rank 0")
    os.kill(first["pids"][0], signal.SIGKILL)
    timeline.wait("step", first=True)

    say(">>> adding a node")
    cluster.add_node(num_cpus=1)
    timeline.wait("step", workers=3)
    timeline.wait("snapshot", replicated=True)

    say(">>> removing a node, without notice")
    cluster.remove_node(nodes[0], allow_graceful=False)
    step = timeline.wait("step", workers=2)["step"]
    timeline.wait("step", step=step + 50)


def main(directory):
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    nodes = [cluster.add_node(num_cpus=1) for _ in range(2)]
    ray.init(cluster.address, log_to_driver=False, logging_level=logging.ERROR)

    disturbed, calm, timeline = f"{directory}/disturbed", f"{directory}/calm", Timeline()
    trainer = ElasticTrainer(RECIPE, Config(run=disturbed, steps=10**6, workers=(2, 3), **SETTINGS), on_event=timeline)
    with ThreadPoolExecutor(1) as background:
        training = background.submit(trainer.fit)
        try:
            disturb(cluster, nodes, timeline)
        finally:
            trainer.stop()
            with suppress(Stopped):
                training.result()

    steps = load_full(disturbed)["step"]
    say(f">>> training to step {steps} again, on one worker that nothing disturbs")
    ElasticTrainer(RECIPE, Config(run=calm, steps=steps, workers=1, standby=False, **SETTINGS)).fit()

    hashes = weights_hash(disturbed), weights_hash(calm)
    say(f"disturbed:   {hashes[0]}")
    say(f"undisturbed: {hashes[1]}")
    ray.shutdown()
    cluster.shutdown()
    return hashes[0] == hashes[1]


if __name__ == "__main__":
    # The timeline takes the place of the usual progress display.
    with tempfile.TemporaryDirectory() as scratch, open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        sys.exit(0 if main(scratch) else "the weights differ")
