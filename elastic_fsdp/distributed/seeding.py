"""Randomness that depends on what is being computed, never on which rank computes it."""

import hashlib
import random
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_all(seed: int, step: int, index: int, purpose: str) -> None:
    """Seed the global generators of torch (CPU, and the current CUDA device), NumPy and `random`."""
    torch_seed = seed_host(seed, step, index, purpose)
    # Unlike torch.manual_seed, this leaves other devices alone and queues nothing for a later CUDA start.
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(torch_seed)


@contextmanager
def seeded(seed: int, step: int, index: int, purpose: str) -> Iterator[None]:
    """Seed the host's global generators for the length of a block, then put them back as they were."""
    put_back = remember_generators(cuda=False)
    seed_host(seed, step, index, purpose)
    try:
        yield
    finally:
        put_back()


def remember_generators(*, cuda: bool) -> Callable[[], None]:
    """Returns a function that puts the global generators back as they are now."""
    torch_state, numpy_state, python_state = torch.get_rng_state(), np.random.get_state(), random.getstate()
    cuda_state = torch.cuda.get_rng_state() if cuda else None

    def put_back() -> None:
        torch.set_rng_state(torch_state)
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        if cuda_state is not None:
            torch.cuda.set_rng_state(cuda_state)

    return put_back


def seed_host(seed: int, step: int, index: int, purpose: str) -> int:
    # All three are Mersenne Twisters, so equal seeds would give related streams.
    digest = hashlib.blake2b(f"{purpose}/{seed}/{step}/{index}".encode(), digest_size=20).digest()
    torch_seed, python_seed, numpy_seed = struct.unpack("<QQI", digest)
    torch.default_generator.manual_seed(torch_seed)
    random.seed(python_seed)
    np.random.seed(numpy_seed)
    return torch_seed
