"""The process that leads a check. It runs none of the user's code, and takes all the others with it when it ends."""

import multiprocessing
import os
import pickle
import shutil
import signal
import threading
from pathlib import Path

from elastic_fsdp.check.launch import RESULT_FILE


def main(name: str) -> None:
    directory = Path(name)
    threading.Thread(target=_end_with_caller, args=(os.dup(0), directory), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # The recipe must not wait for input.

    import torch

    from elastic_fsdp.check.procedure import run_check

    torch.set_num_threads(1)  # A fork cannot use its parent's thread pool.
    torch.optim.SGD([torch.empty(0)])  # The first optimizer imports the compiler. Here that is paid once for all forks.
    fresh = multiprocessing.get_context("spawn")
    # Importing a library may start CUDA, which a fork could then not use.
    quick = fresh if torch.cuda.device_count() else multiprocessing.get_context("fork")
    draft = run_check(directory, quick, fresh)
    (directory / RESULT_FILE).write_bytes(pickle.dumps(draft))
    os._exit(0)


def _end_with_caller(pipe: int, directory: Path) -> None:
    os.read(pipe, 1)
    for child in multiprocessing.active_children():
        child.kill()
    shutil.rmtree(directory, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
