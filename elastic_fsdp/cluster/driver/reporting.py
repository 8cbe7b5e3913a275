"""Turning the life of the generations and the policy's decisions into events."""

from collections.abc import Iterator, Sequence

from pydantic.alias_generators import to_snake

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.driver.members.generation import Generation
from elastic_fsdp.cluster.driver.members.worker_pool import Group, Worker, WorkerPool
from elastic_fsdp.cluster.policy.actions import Action, Stay
from elastic_fsdp.cluster.policy.faults import Fault
from elastic_fsdp.config import Config
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.storage import redact
from elastic_fsdp.text import count
from elastic_fsdp.training import reports


class Reporter:
    def __init__(self, bus: EventBus, workers: WorkerPool) -> None:
        self.cause = "start"  # Why the next generation will start.
        self.trained = False
        self._bus = bus
        self._workers = workers
        self._last_stay: tuple[int, str] | None = None
        self._stays_shown: set[str] = set()
        self._standby: int | None = None  # The number under which a full set of spares has been announced.

    def sizes(self, config: Config, sizes: tuple[int, ...]) -> None:
        if sizes != config.world_sizes:
            self._bus.notice(
                f"using {', '.join(map(str, sizes))} workers only: other sizes would not shorten a step of "
                f"{config.global_batch} samples in micro-batches of {config.micro_batch}"
            )

    def decided(self, action: Action) -> None:
        """Log an action. A reason not to grow is logged when it changes, and shown once for each generation."""
        message = ""
        if isinstance(action, Stay):
            if (action.workers, action.reason) == self._last_stay:
                return
            self._last_stay = (action.workers, action.reason)
            if action.reason not in self._stays_shown:
                self._stays_shown.add(action.reason)
                message = f"staying at {count(action.workers, 'worker')}: {action.reason}"
        data = {name: sorted(value) if isinstance(value, frozenset) else value for name, value in vars(action).items()}
        self._bus.emit("decision", message, action=to_snake(type(action).__name__), **data)

    def launched(self, groups: Sequence[Group], running: Generation | None) -> None:
        workers, spare = sum(len(group.workers) for group in groups), groups[0].spare
        meanwhile = f" while training goes on with {running.size}" if running else ""
        where = f"node {groups[0].node[:8]}" if len(groups) == 1 else count(len(groups), "node")
        message = "" if spare else f"starting {count(workers, 'worker')} on {where}{meanwhile}"
        self._bus.emit("launch", message, workers=workers, nodes=[group.node for group in groups], standby=spare)

    def formed(self, generation: Generation) -> None:
        self._bus.emit("boot", generation=generation.id, workers=generation.size, standby=False)

    def ready(self, generation: Generation, seconds: float) -> None:
        self._ready(generation.id, generation.workers, seconds)

    def watch_spares(self, running: Generation | None, numbers: Iterator[int], now: float) -> None:
        """Announce the standby, as a generation that never starts, while every rank has a spare."""
        complete = running is not None and self._workers.all_have_idle(running.slots)
        if running and complete and self._standby is None:
            self._standby = next(numbers)
            spares = [self._workers.idle_at(slot)[0] for slot in running.rank_at]
            self._bus.emit("boot", generation=self._standby, workers=len(spares), standby=True)
            self._ready(self._standby, spares, now - max(spare.group.boot_began for spare in spares))
        elif not complete and self._standby is not None:
            self._bus.emit("retire", generation=self._standby, started=False)
            self._standby = None

    def resumed(self, generation: Generation, progress: int) -> None:
        self._last_stay = None
        self._stays_shown.clear()
        source = generation.source
        step = generation.step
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
        why = "its loss or gradient is not finite" if report.weight else "it has nothing to train on, and so no loss"
        message = f"skipped step {report.step}: {why}" if report.skipped else ""
        memory = max((worker.heartbeat.memory for worker in generation.workers if worker.heartbeat), default=0)
        data = vars(report) | {"gpu": report.gpu and vars(report.gpu)}
        self._bus.emit("step", message, **data, workers=generation.size, first=first, memory=memory)

    def evaluated(self, report: reports.Evaluated) -> None:
        values = ", ".join(f"{name.removeprefix('eval/')} {value:.4g}" for name, value in report.metrics.items())
        self._bus.emit("evaluation", f"evaluated step {report.step}: {values}" if values else "", **vars(report))

    def logged(self, report: reports.LoggedText | reports.LoggedImage) -> None:
        data = vars(report) | {"name": redact(report.name)}
        if isinstance(report, reports.LoggedText):
            self._bus.emit("text", **data | {"texts": [redact(text) for text in report.texts]})
        else:
            self._bus.emit("image", **data)

    def consumed(self, report: reports.Consumed) -> None:
        def text(name: str, figures: dict[str, float]) -> str:
            unit = "tokens" if "tokens" in figures else "samples"
            return f"{name} {figures[unit]:,} {unit} ({figures['epochs']:.3g} epochs)"

        shown = ", ".join(text(*source) for source in report.sources.items())
        message = f"data up to step {report.step}: {shown}" if report.saved else ""
        self._bus.emit("data", message, step=report.step, sources=report.sources)

    def fault(self, generation: Generation | None, fault: Fault, *, spare: bool) -> None:
        if generation:
            self.cause = fault.kind
        # A traceback is shown once, if the job gives up. A hung rank's stack is of use now.
        stack = f"\n{fault.details}" if fault.kind == "hang" and fault.details else ""
        message = ("among the workers that do not train, " if spare else "") + fault.summary + stack
        id_ = generation.id if generation else None
        self._bus.emit("fault", message, generation=id_, cause=fault.kind, node=fault.node, spare=spare)

    def cause_of_death(self, cause: str) -> None:
        if "low on memory" in cause or "out of memory" in cause.partition("\n")[0]:
            self._bus.warn("Ray killed a worker because its node ran out of memory; the manual says how to size that")

    def spent(self, reason: str) -> None:
        self._bus.notice(f"each worker can serve only once, so resizes and restarts depend on the standby: {reason}")

    def ended(self, generation: Generation) -> None:
        self._bus.emit("retire", generation=generation.id, started=True)

    def relay(self, worker: Worker, rank: int | None, message: object) -> None:
        """Pass on a message that is for the user alone."""
        match message:
            case reports.Notice():
                self._bus.notice(message.text)
            case reports.Profiled():
                text = f"wrote a profile from step {message.step} on: {message.uri}"
                self._bus.emit("profile", text, uri=message.uri, step=message.step, rank=rank)
            # Later workers would only repeat what the recipe prints while it is being built.
            case messages.Output() if rank is not None or not self.trained:
                label, number = ("slot", worker.slot) if rank is None else ("rank", rank)
                for line in message.lines:
                    self._bus.emit("output", f"[{label} {number}] {line}", rank=rank, slot=worker.slot)

    def _ready(self, number: int, workers: Sequence[Worker], seconds: float) -> None:
        nodes, pids = [worker.group.node for worker in workers], [worker.pid for worker in workers]
        self._bus.emit("ready", generation=number, seconds=seconds, nodes=nodes, pids=pids)
