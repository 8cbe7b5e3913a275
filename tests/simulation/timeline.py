"""Virtual time, and generators that run as processes in it."""

import heapq
import itertools


class Timeline:
    def __init__(self):
        self.now = 0.0
        self._queue = []
        self._order = itertools.count()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._queue, (self.now + seconds, next(self._order), action, arguments))

    def advance(self):
        self.now, _, action, arguments = heapq.heappop(self._queue)
        action(*arguments)


class Process:
    """Runs a generator that yields seconds to sleep, or a condition to wait for. `wake` looks at that again."""

    def __init__(self, timeline, generator):
        self.done = False
        self._timeline = timeline
        self._generator = generator
        self._condition = None
        timeline.after(0, self._resume)

    def wake(self):
        if self._condition and self._condition():
            self._condition = None
            self._timeline.after(0, self._resume)

    def _resume(self):
        while not self.done:
            wanted = next(self._generator, None)
            if wanted is None:
                self.done = True
            elif not callable(wanted):
                self._timeline.after(wanted, self._resume)
                return
            elif not wanted():
                self._condition = wanted
                return
