"""The only module here that uses names which are not public. A refactoring may change it, and no other."""

import torch.distributed as dist

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.cli import main
from elastic_fsdp.cluster.driver.preflight import preflight
from elastic_fsdp.data.build import bind
from elastic_fsdp.storage import Storage
from tests.release.recording import tensors_of
from tests.support.ranks import run_ranks
from tests.support.stepper import Stepper


def tool(*arguments):
    """Run `elastic-fsdp` in this process, and return its exit status."""
    return main([str(argument) for argument in arguments])


def resume_without_ray(recipe, config):
    """Make the driver's checks, then train on gloo processes. Returns each step's metrics and the final tensors."""
    plan = preflight(recipe, config, print)
    directory, checksum = plan.start.directory, plan.start.checksum
    recipe = bind(recipe, plan.terms)

    def train():
        node = {"local_rank": dist.get_rank(), "local_world": dist.get_world_size()}
        engine = Stepper(recipe, config, "cpu", notify=print, **node)
        try:
            engine.restore(Checkpoint.open(Storage(config.run).child(directory), checksum))
            metrics = [engine.train_step(tuple, lambda: None).metrics for _ in range(engine.step, config.steps)]
            state = {".".join(map(str, key)): value for key, value in engine.state().items()}
            return metrics, tensors_of({k: v for k, v in state.items() if k.startswith(("model.", "optimizer."))})
        finally:
            engine.close()

    return run_ranks(config.workers, train)[0]
