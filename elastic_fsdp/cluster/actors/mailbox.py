"""The actor through which the driver and the workers talk. The driver owns it, so it ends with the driver."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Any

from elastic_fsdp.cluster.messages import Envelope, Heartbeat, Order, Setup


class Mailbox:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._envelopes: list[Envelope] = []
        self._arrived = asyncio.Event()
        self._beats: dict[int, dict[int, tuple[float, Heartbeat]]] = defaultdict(dict)
        self._last_post: dict[int, dict[int, int]] = defaultdict(dict)
        self._orders: dict[int, list[Order]] = defaultdict(list)
        self._ordered = asyncio.Condition()
        self._closed: set[int] = set()

    async def setup(self) -> Setup:
        return self._setup

    async def post(
        self, generation: int, rank: int, number: int, messages: list[Any], beat: Heartbeat | None = None
    ) -> bool:
        """Take a rank's messages. False tells it that its generation has ended."""
        if generation in self._closed:
            return False
        if beat:
            self._beats[generation][rank] = (time.monotonic(), beat)
        # A call whose reply was lost is made again.
        if messages and number > self._last_post[generation].get(rank, -1):
            self._last_post[generation][rank] = number
            self._envelopes += [Envelope(generation, rank, message) for message in messages]
            self._arrived.set()
        return True

    async def collect(self, timeout: float) -> tuple[list[Envelope], dict[int, dict[int, Heartbeat]]]:
        """New messages, and each rank's last heartbeat. Its age is taken here, so a slow driver sees no silence."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._arrived.wait(), timeout)
        self._arrived.clear()
        envelopes = self._envelopes
        self._envelopes = []
        now = time.monotonic()
        return envelopes, {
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
            self._last_post.pop(generation, None)
            self._ordered.notify_all()
