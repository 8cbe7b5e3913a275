"""A run with a frozen base on a cluster that changes."""

import os
import signal

import pytest

from elastic_fsdp import load_full
from elastic_fsdp.checkpoint.run.attempts import is_frozen, list_attempts
from elastic_fsdp.checkpoint.run.log import RunLog
from elastic_fsdp.cli import main
from elastic_fsdp.storage import Storage
from tests.support import adapted, workload
from tests.support.cluster import cluster
from tests.support.jobs import Job

pytestmark = [pytest.mark.ray, pytest.mark.long, pytest.mark.timeout(1800)]
RECIPE = {"width": 1024, "layers": 2, "variant": "tests.support.adapted:variant"}


def test_it_recovers_from_memory_and_stores_the_base_once(bucket, tmp_path):
    run, settings = f"{bucket}/run", {"steps": 10**6, "workers": (1, 2), "keep": 99, "standby": False}
    with cluster() as nodes:
        first, _ = nodes.add_node(), nodes.add_node()
        with Job(tmp_path, nodes.address, RECIPE | {"pause": 0.3}, run=run, **settings) as job:
            job.wait_until_training(2)

            # Before the first checkpoint a node is lost, so that only the replicas have its frozen weights.
            job.wait_for_replicas()
            job.mark()
            nodes.kill_node(first)
            assert job.wait_until_training(1)["source"] == "snapshot"
            assert not RunLog(Storage(run)).commits
            assert main(["save", run, "--wait", "240"]) == 0

            job.mark()
            newcomer = nodes.add_node()
            assert job.wait_until_training(2)["source"] == "snapshot"
            assert main(["save", run, "--wait", "240"]) == 0

            job.wait_for_replicas()
            job.mark()
            os.kill(job.pid_on(newcomer), signal.SIGKILL)
            assert job.wait_until_training()["source"] == "snapshot"
            assert main(["stop", run, "--wait", "240"]) == 0
            assert job.finish() == 3

        steps = RunLog(Storage(run)).latest.step + 2
        with Job(tmp_path / "again", nodes.address, RECIPE, run=run, **(settings | {"steps": steps})) as job:
            assert job.finish() == 0, job.output

    assert workload.differing(run, workload.undisturbed(steps, RECIPE)) == []
    sizes = {name: sum(objects.values()) for name, objects in list_attempts(Storage(run)).items()}
    further = [size for name, size in sizes.items() if not is_frozen(name)]
    assert len(further) == len(sizes) - 1 >= 4
    assert max(further) <= 1.5 * adapted.trainable_bytes(load_full(run))
    assert main(["verify", run]) == 0
