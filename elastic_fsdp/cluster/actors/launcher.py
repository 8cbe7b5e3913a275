"""The actor that runs each generation's `TorchTrainer.fit()`.

Ray Train offers no way to cancel a fit. Its actors belong to the process that called it, though, so with the fits
in an actor of their own the driver can end them all at once, and is never left with a thread inside Ray.
"""

import asyncio
import gc
import tempfile
import threading
import uuid
from typing import Any

from elastic_fsdp.cluster.actors.actor_options import NODE_LABEL
from elastic_fsdp.cluster.messages import FROM_LAUNCHER, GenerationEnded


def launcher_environment(*, watch_preemption: bool) -> dict[str, str]:
    return {
        # Relative paths in a recipe must mean the same to the workers as to the driver.
        "RAY_CHDIR_TO_TRIAL_DIR": "0",
        # Printing and logging stay as in a plain program.
        "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
        "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
        # How soon a dead worker is noticed where its peers are blocked in NCCL, or where it has none.
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
        # The watcher is one more process to boot, and only needed where the driver cannot see drains itself.
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": str(int(watch_preemption)),
        "RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S": "1",
    }


def _trainer_class() -> type:
    from ray.train.torch import TorchTrainer

    class Trainer(TorchTrainer):
        # Ray Train starts a detached actor for each fit, to remove its placement group. On a cluster without the
        # dashboard that actor never ends, and nothing public turns it off. `RayLauncher.end` does its work.
        def _create_default_callbacks(self) -> list[Any]:
            callbacks = super()._create_default_callbacks()
            return [each for each in callbacks if type(each).__name__ != "PlacementGroupCleanerCallback"]

    return Trainer


class Launcher:
    def __init__(self, mailbox: Any, *, watch_preemption: bool) -> None:
        gc.disable()
        import ray.train.torch  # noqa: F401  (takes seconds, which pass here while the slots start)

        gc.freeze()
        gc.enable()
        self._mailbox = mailbox
        self._watch_preemption = watch_preemption

    async def wait(self, seconds: float) -> None:
        """Return after `seconds`. The driver keeps one call pending, which fails as soon as this actor dies."""
        await asyncio.sleep(seconds)

    async def boot(self, generation: int, nodes: list[str], device_type: str, threads: int) -> None:
        threading.Thread(target=self._fit, args=(generation, nodes, device_type, threads), daemon=True).start()

    def _fit(self, generation: int, nodes: list[str], device_type: str, threads: int) -> None:
        from ray.train import FailureConfig, RunConfig, ScalingConfig, WorkerGroupError

        from elastic_fsdp.cluster.actors.process_group import ProcessGroupConfig

        backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
        arguments = (self._mailbox, generation, device_type, threads, self._watch_preemption)

        def work() -> None:
            # Imported here, so that Ray Train's controller, which unpickles this function, does not.
            from elastic_fsdp.cluster.worker.main import run_worker

            run_worker(*arguments)

        ended = GenerationEnded("the workers returned", {})
        try:
            with tempfile.TemporaryDirectory(prefix="elastic-fsdp-") as unused_results:
                _trainer_class()(
                    work,
                    torch_config=ProcessGroupConfig(backend, self._mailbox, generation),
                    # The slots hold the real resources, so generations can overlap on them.
                    scaling_config=ScalingConfig(
                        num_workers=len(nodes),
                        resources_per_worker={"CPU": 0, "memory": 1024},
                        label_selector=[{NODE_LABEL: node} for node in nodes],
                    ),
                    run_config=RunConfig(
                        name=f"elastic-fsdp-generation-{generation}-{uuid.uuid4().hex[:8]}",
                        storage_path=unused_results,
                        # Ray would retry at a size that may no longer fit.
                        failure_config=FailureConfig(
                            max_failures=0, controller_failure_limit=0, max_preemption_failures=0
                        ),
                        worker_runtime_env={"env_vars": {"OMP_NUM_THREADS": str(threads)}},
                    ),
                ).fit()
        except Exception as failure:
            blamed = failure.worker_failures if isinstance(failure, WorkerGroupError) else {}
            # Ray has no public type for this failure.
            timed_out = "worker group startup timed out" in str(failure)
            ended = GenerationEnded(str(failure), {rank: str(error) for rank, error in blamed.items()}, timed_out)
        self._mailbox.post.remote(generation, FROM_LAUNCHER, 0, [ended])
