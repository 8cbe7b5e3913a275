"""A seeded campaign of faults against one run, on a local cluster of several nodes and MinIO behind a proxy.

    python -m benchmarks.chaos [--seed 0] [--faults 100] [--every SECONDS]

Each round strikes one to four times, seconds apart, so that faults also land in boots, restores and saves. The
job must then commit a new step in time. At the end nothing may be left behind, and the weights must be those of
an undisturbed run. The seed fixes the faults, but not the moments in the job's life that they hit. With --every,
single faults come at that interval instead, which shows the goodput at a given rate of faults.
"""

import argparse
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import psutil

from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.storage import Storage
from tests.support import workload
from tests.support.cluster import cluster, job_processes, kill_all
from tests.support.jobs import Job, wait_for
from tests.support.proxy import Proxy
from tests.support.s3 import s3_server

SETTINGS = {"global_batch": 6, "micro_batch": 1}
RECOVERY_LIMIT = 900  # beyond the ten minutes that a driver gives its first workers to start
STORAGE_FAULTS = ("slow_down", "internal_error", "reset", "stall", "lost_reply", "short_body", "expired", "full")
WEIGHTS = {
    "kill_worker": 5,
    "freeze_worker": 2,
    "kill_slot": 1,
    "kill_helper": 1,
    "join": 5,
    "drain": 3,
    "kill_node": 2,
    "silence_node": 1,
    "kill_driver": 1,
    "freeze_driver": 1,
    "kill_cluster": 1,
    "corrupt": 1,
    "storage_fault": 10,
    "outage": 1,
}


class Campaign:
    """Each fault is a method, which returns False where it finds nothing to strike."""

    def __init__(self, seed, scratch, run, proxy):
        self.random, self.scratch, self.run, self.proxy = random.Random(seed), scratch, run, proxy
        self.jobs, self.frozen_drivers, self.silent_nodes, self.doomed = [], [], [], set()
        self.corrupted = set()
        self.stack = ExitStack()
        self.start_cluster()

    @property
    def job(self):
        return self.jobs[-1]

    def start_cluster(self):
        self.cluster = self.stack.enter_context(cluster())
        for _ in range(2):
            self.cluster.add_node()
        self.start_driver()

    def start_driver(self):
        settings = SETTINGS | {"run": self.run, "steps": 10**8, "workers": (1, 3), "checkpoint_every": "4s"}
        directory, environment = self.scratch / f"driver-{len(self.jobs)}", {"AWS_ENDPOINT_URL": self.proxy.endpoint}
        self.jobs.append(Job(directory, self.cluster.address, {"pause": 0.25}, environment, **settings))

    def events(self, kind):
        return [event for job in self.jobs for event in job.events(kind, ever=True)]

    def pick_node(self):
        nodes = [node for node in self.cluster.nodes if node not in self.doomed]
        if not nodes:
            return None
        self.doomed.add(node := self.random.choice(nodes))
        return node

    def strike_process(self, name, number):
        processes = sorted(job_processes(name), key=lambda process: process.pid)
        # The oldest are those that train. Now and then a spare or a booting worker is hit instead.
        candidates = processes[:2] if self.random.random() < 0.7 else processes
        with suppress(IndexError, psutil.NoSuchProcess):
            self.random.choice(candidates).send_signal(number)
            return True
        return False

    def kill_worker(self):
        return self.strike_process("RayTrainWorker", signal.SIGKILL)

    def freeze_worker(self):
        return self.strike_process("RayTrainWorker", signal.SIGSTOP)

    def kill_slot(self):
        return self.strike_process("Slot", signal.SIGKILL)

    def kill_helper(self):
        return self.strike_process(self.random.choice(["TrainController", "SynchronizationActor"]), signal.SIGKILL)

    def join(self):
        return len(self.cluster.nodes.keys() - self.doomed) < 3 and self.cluster.add_node()

    def drain(self):
        if node := self.pick_node():
            self.cluster.drain(node, self.random.choice([2, 10, 45]))
        return node

    def kill_node(self):
        if node := self.pick_node():
            self.cluster.kill_node(node)
        return node

    def silence_node(self):
        """Its sockets stay open, and nothing on it answers again."""
        if node := self.pick_node():
            self.silent_nodes.append(node)
            for process in self.cluster.processes(node):
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
        return node

    def kill_driver(self):
        self.job.process.kill()
        self.start_driver()
        return True

    def freeze_driver(self):
        """A newer driver is started, and the frozen one is woken once that has made progress."""
        if not self.job.events("start", ever=True):
            return False
        self.job.process.send_signal(signal.SIGSTOP)
        self.frozen_drivers.append(self.job)
        self.start_driver()
        return True

    def kill_cluster(self):
        for job in [self.job, *self.frozen_drivers]:
            job.process.kill()
        self.frozen_drivers, self.silent_nodes = [], []
        self.stack.close()
        self.start_cluster()
        return True

    def corrupt(self):
        """Damage the newest checkpoint behind a dead driver, so that the next one meets the damage."""
        storage = Storage(self.run)
        if len([commit for commit in RunLog(storage).commits if commit.directory not in self.corrupted]) < 3:
            return False
        self.job.process.kill()
        self.job.process.wait()
        self.corrupted.add(directory := RunLog(storage).latest.directory)
        name, size = max(storage.list(f"{directory}/").items(), key=lambda item: (".distcp" in item[0], item[1]))
        if self.random.random() < 0.3:
            storage.delete([name])
        else:
            data = bytearray(storage.get(name))
            for offset in range(self.random.randrange(64), size, 64):
                data[offset] ^= 1
            storage.put(name, [bytes(data)])
        self.start_driver()
        return True

    def storage_fault(self):
        fault = self.random.choice(STORAGE_FAULTS)
        # A store that refuses a new driver's first requests rightly ends it, so refusals spare the log.
        shards_only = fault in ("expired", "full")
        self.proxy.inject(
            fault,
            times=1 if fault == "stall" else self.random.randint(1, 6),
            when=lambda request: not shards_only or (request.method == "PUT" and ".distcp" in request.path),
        )
        return True

    def outage(self):
        ends = time.time() + self.random.uniform(10, 40)
        self.proxy.inject("reset", times=math.inf, when=lambda _: time.time() < ends)
        return True

    def recover(self):
        """Wait for a commit of a step that was trained after the last fault. Returns the seconds that it took."""
        began = time.time()
        if not self.cluster.nodes.keys() - self.doomed:
            self.cluster.add_node()

        def recovered():
            if self.job.process.poll() is not None:
                # As a scheduler would: a driver may refuse to start during an outage, or give up after three blows.
                last = self.job.output.rpartition("error: ")[2]
                assert any(cause in last for cause in ("giving up after 3", self.proxy.endpoint)), self.job.output
                print(f"    restarting a driver that ended with: {last.splitlines()[0][:150]}", flush=True)
                self.start_driver()
            fresh = [event["step"] for event in self.job.events("step", ever=True) if event["time"] > began + 1]
            return fresh and any(e["step"] >= fresh[0] and e["time"] > began for e in self.job.events("checkpoint"))

        wait_for(recovered, lambda: f"a new commit:\n{self.job.output}", RECOVERY_LIMIT)
        seconds = time.time() - began
        for job in self.frozen_drivers:
            job.process.send_signal(signal.SIGCONT)
            assert job.finish() == 4, job.output
        for node in self.silent_nodes:
            self.cluster.kill_node(node)
        self.frozen_drivers, self.silent_nodes = [], []
        return seconds

    def check_no_commit_was_lost(self):
        commits = [event for event in self.events("checkpoint") if event["directory"] not in self.corrupted]
        for resume in self.events("resume"):
            earlier = [commit for commit in commits if commit["time"] < resume["time"] - 5]
            assert resume["step"] >= max((commit["step"] for commit in earlier), default=0), resume
        assert {commit.directory for commit in RunLog(Storage(self.run)).damaged} <= self.corrupted


def tool(*arguments):
    command = [sys.executable, "-m", "elastic_fsdp.cli", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def conduct(campaign, faults, every):
    struck, recoveries, shared_memory = Counter(), [campaign.recover()], set(os.listdir("/dev/shm"))
    began, required = time.time(), set() if every else set(WEIGHTS)
    while struck.total() < faults or required - struck.keys():
        names, wanted = [], 1 if every else campaign.random.randint(1, 4)
        while len(names) < wanted:
            missing = sorted(required - struck.keys() - set(names)) if struck.total() >= 0.7 * faults else []
            [name] = campaign.random.choices([*WEIGHTS, *missing], [*WEIGHTS.values(), *[20] * len(missing)])
            if getattr(campaign, name)():
                names.append(name)
                time.sleep(campaign.random.choice([0, 0, 0.5, 2, 8]))
        struck.update(names)
        recoveries.append(campaign.recover())
        campaign.check_no_commit_was_lost()
        print(f"{struck.total():4} {', '.join(names)}: a new commit after {recoveries[-1]:.0f} s", flush=True)
        time.sleep(max(0.0, began + struck.total() * every - time.time()))

    campaign.proxy.heal()
    campaign.job.process.terminate()
    assert campaign.job.finish() == 3, campaign.job.output
    wait_for(lambda: not job_processes(), lambda: f"these to end: {job_processes()}", 120)
    assert set(os.listdir("/dev/shm")) <= shared_memory, "shared memory was left behind"
    return struck, recoveries


def judge(campaign):
    storage = Storage(campaign.run)
    tool("gc", campaign.run)
    log = RunLog(storage)
    stored = {name.rpartition("/")[0] for name in storage.list("checkpoints/")}
    assert stored == set(log.state.entries), "attempts were left behind"
    assert not storage.uploads(), "uploads were left behind"
    step = log.latest.step
    assert workload.differing(campaign.run, workload.undisturbed(step, **SETTINGS)) == []
    print(f"step {step} is bit-identical to an undisturbed run's; no commit was lost, and nothing was left behind")
    print(tool("status", campaign.run))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--every", type=float, default=0.0, metavar="SECONDS")
    parser.add_argument("--keep", type=Path, help="a directory in which to leave the drivers' logs and a report")
    options = parser.parse_args()
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        s3 = stack.enter_context(s3_server(scratch / "s3"))
        stack.enter_context(mock.patch.dict(os.environ, s3.environment))
        proxy = stack.enter_context(Proxy(s3.endpoint))
        campaign = Campaign(options.seed, options.keep or scratch, s3.new_bucket() + "/run", proxy)
        stack.callback(campaign.stack.close)
        stack.callback(lambda: kill_all(job.process for job in campaign.jobs))
        struck, recoveries = conduct(campaign, options.faults, options.every)
        print(f"{struck.total()} faults under {len(campaign.jobs)} drivers: {json.dumps(struck)}")
        print(f"the longest wait for a new commit was {max(recoveries):.0f} s")
        judge(campaign)
        if options.keep:
            tool("report", campaign.run, "--output", str(options.keep / "report.html"))


if __name__ == "__main__":
    main()
