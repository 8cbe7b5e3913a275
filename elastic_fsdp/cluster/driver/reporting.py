"""Turning the life of the generations into events, and keeping the pace that they show."""

import statistics
from collections import deque

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.driver.generation import Generation
from elastic_fsdp.cluster.policy.faults import Fault
from elastic_fsdp.config import Config
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.text import count
from elastic_fsdp.training import reports


class Reporter:
    def __init__(self, config: Config, bus: EventBus, sizes: tuple[int, ...]) -> None:
        self.cause = "start"
        """Why the next generation will start."""
        self._config, self._bus = config, bus
        self._step_seconds: deque[float] = deque(maxlen=20)
        self._boot_seconds = 0.0
        self.trained = False
        if sizes != config.world_sizes:
            bus.notice(
                f"using {', '.join(map(str, sizes))} workers only: other sizes would not shorten a step of "
                f"{config.global_batch} samples in micro-batches of {config.micro_batch}"
            )

    @property
    def step_seconds(self) -> float:
        return statistics.median(self._step_seconds or [0.0])

    def ends_before_a_boot(self, running: Generation) -> bool:
        """Until a few steps have been timed, the answer is yes."""
        return (
            len(self._step_seconds) < 2 or (self._config.steps - running.step) * self.step_seconds < self._boot_seconds
        )

    def booting(self, generation: Generation, running: Generation | None) -> None:
        standby = running is not None and running.nodes == generation.nodes
        meanwhile = f" while training goes on with {running.size}" if running else ""
        message = "" if standby else f"starting {count(generation.size, 'worker')}{meanwhile}"
        self._bus.emit("boot", message, generation=generation.id, workers=generation.size, standby=standby)

    def ready(self, generation: Generation, now: float) -> None:
        self._boot_seconds = now - generation.booted
        pids = [worker.pid for _, worker in sorted(generation.workers.items())]
        nodes = [worker.node for _, worker in sorted(generation.workers.items())]
        self._bus.emit("ready", generation=generation.id, seconds=self._boot_seconds, nodes=nodes, pids=pids)

    def resumed(self, generation: Generation, progress: int) -> None:
        source, step = generation.source, generation.step
        if isinstance(source, Commit):
            origin = "checkpoint"
            message = f"resumed step {step}, saved by {count(source.world_size, 'worker')}, on {generation.size}"
        elif source:
            origin = "snapshot"
            message = f"resumed step {step}, from memory, on {count(generation.size, 'worker')}"
        else:
            origin = "new"
            message = f"started from step 0 on {count(generation.size, 'worker')}"
        redone = max(0, progress - step)
        self._bus.emit(
            "resume",
            message + (f"; {count(redone, 'step')} to redo" if redone else ""),
            generation=generation.id,
            workers=generation.size,
            step=step,
            source=origin,
            cause=self.cause,
            redone=redone,
        )

    def stepped(self, generation: Generation, report: reports.Stepped, *, first: bool) -> None:
        self.trained = True
        if not first:
            self._step_seconds.append(report.seconds)
        message = f"skipped step {report.step}: its loss or gradient is not finite" if report.skipped else ""
        memory = max((beat.memory for beat in generation.beats.values()), default=0)
        self._bus.emit("step", message, **vars(report), workers=generation.size, first=first, memory=memory)

    def fault(self, generation: Generation | None, fault: Fault, *, spare: bool) -> None:
        if not spare:
            self.cause = fault.kind
        # A traceback is shown once, if the job gives up. A hung rank's stack is of use now.
        stack = f"\n{fault.details}" if fault.kind == "hang" and fault.details else ""
        message = ("among the spare workers, " if spare else "") + fault.summary + stack
        id_ = generation.id if generation else None
        self._bus.emit("fault", message, generation=id_, cause=fault.kind, node=fault.node, spare=spare)

    def ended(self, generation: Generation) -> None:
        self._bus.emit("retire", generation=generation.id, started=generation.turn is not None)

    def relay(self, generation: Generation, rank: int, message: object) -> None:
        match message:
            case reports.Evaluated():
                values = ", ".join(
                    f"{name.removeprefix('eval/')} {value:.4g}" for name, value in message.metrics.items()
                )
                self._bus.emit("evaluation", f"evaluated step {message.step}: {values}", **vars(message))
            case reports.Notice():
                self._bus.notice(message.text)
            # A spare would only repeat what the recipe prints while it is being built.
            case messages.Output() if generation.turn is not None or not self.trained:
                for line in message.lines:
                    self._bus.emit("output", f"[rank {rank}] {line}", rank=rank)
