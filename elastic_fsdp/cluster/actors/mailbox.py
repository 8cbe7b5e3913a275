"""The actor through which the driver and the workers talk. The driver owns it, so it ends with the driver."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from elastic_fsdp.cluster.messages import Beat, Order, Setup

Letter = tuple[int, int, Any]
"""Generation, rank and message."""


class Mailbox:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._letters: list[Letter] = []
        self._arrived = asyncio.Event()
        self._beats: dict[int, dict[int, tuple[float, Beat]]] = defaultdict(dict)
        self._posts: dict[int, dict[int, int]] = defaultdict(dict)
        self._orders: dict[int, list[Order]] = defaultdict(list)
        self._ordered = asyncio.Condition()
        self._closed: set[int] = set()

    async def setup(self) -> Setup:
        return self._setup

    async def post(
        self, generation: int, rank: int, number: int, messages: list[Any], beat: Beat | None = None
    ) -> bool:
        """Take a rank's messages. False tells it that its generation has ended."""
        if generation in self._closed:
            return False
        if beat:
            self._beats[generation][rank] = (time.monotonic(), beat)
        # A call whose reply was lost is made again.
        if messages and number > self._posts[generation].get(rank, -1):
            self._posts[generation][rank] = number
            self._letters += [(generation, rank, message) for message in messages]
            self._arrived.set()
        return True

    async def collect(self, timeout: float) -> tuple[list[Letter], dict[int, dict[int, Beat]]]:
        """New letters, and every rank's last beat. Ages are taken here, so a slow driver sees no false silence."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._arrived.wait(), timeout)
        self._arrived.clear()
        letters, self._letters, now = self._letters, [], time.monotonic()
        return letters, {
            generation: {rank: replace(beat, age=now - heard) for rank, (heard, beat) in beats.items()}
            for generation, beats in self._beats.items()
        }

    async def order(self, generation: int, order: Order) -> None:
        async with self._ordered:
            if generation not in self._closed:
                self._orders[generation].append(order)
                self._ordered.notify_all()

    async def orders(self, generation: int, seen: int) -> list[Order] | None:
        """Wait for orders after the first `seen`. None means that the generation has ended."""
        async with self._ordered:
            await self._ordered.wait_for(lambda: generation in self._closed or len(self._orders[generation]) > seen)
            return None if generation in self._closed else self._orders[generation][seen:]

    async def close(self, generation: int) -> None:
        async with self._ordered:
            self._closed.add(generation)
            self._orders.pop(generation, None)
            self._beats.pop(generation, None)
            self._posts.pop(generation, None)
            self._ordered.notify_all()
