"""The entry of a worker's process. It checks in before it imports torch, so its slot watches the whole boot."""

import gc
import math
import os
import sys
import threading
import time
from typing import NoReturn

import ray
import ray.train
import ray.util

from elastic_fsdp.cluster import messages, program
from elastic_fsdp.cluster.console import forward_output
from elastic_fsdp.cluster.worker.link import Link
from elastic_fsdp.cluster.worker.peers import Peers
from elastic_fsdp.errors import RecipeError

# The methods of Ray Train's context, and the variables that have their answers for the generation.
_CONTEXT = {
    "get_world_rank": "RANK",
    "get_world_size": "WORLD_SIZE",
    "get_local_rank": "LOCAL_RANK",
    "get_local_world_size": "LOCAL_WORLD_SIZE",
    "get_node_rank": "NODE_RANK",
}


def run_worker(driver: str, order: messages.BootGroup) -> NoReturn:
    """Never returns: the slot kills this process, or it ends with its group."""
    gc.disable()  # Collections would walk the imports again and again.
    context = ray.train.get_context()
    peers = Peers(driver)
    slot = peers[order.slots[context.get_world_rank()]]
    check_in = messages.CheckIn(os.getpid(), ray.util.get_current_placement_group())
    setup, gpu = ray.get(slot.check_in.remote(order.group, check_in, ray.get_runtime_context().current_actor))
    link = Link(slot, order.group)
    # A recipe that asks Ray Train for its rank means the one in the generation, not its place in the group.
    for method, variable in _CONTEXT.items():
        setattr(type(context), method, lambda _, variable=variable: int(os.environ[variable]))
    if setup.watch_preemption:
        threading.Thread(target=_watch_preemption, args=(link,), daemon=True).start()

    os.environ.update(setup.environment)
    if os.path.isdir(setup.directory):
        os.chdir(setup.directory)
    sys.path += [entry for entry in setup.import_path if entry not in sys.path]
    try:
        if problem := program.mismatch(setup.program):
            raise RecipeError(problem)
        program.install(setup.program)
    except RecipeError as error:
        link.send(messages.Failed("exception", str(error), "", error))
        threading.Event().wait()

    from elastic_fsdp.cluster.worker.service import Service

    gc.freeze()  # The imports live for ever.
    gc.enable()
    forward_output(link.send, printed=setup.forward_output)
    Service(link, peers, setup, gpu, local_world=len(order.slots)).run(build_ahead=order.build_ahead)


def _watch_preemption(link: Link) -> None:
    # The call is a barrier, so every worker of the group keeps making it.
    while True:
        if notice := ray.train.get_preemption_info():
            seconds_left = notice.deadline_ms / 1000 - time.time() if notice.deadline_ms else math.inf
            link.send(messages.Preempted(dict.fromkeys(notice.preempted_node_ids, seconds_left)))
        time.sleep(1)
