"""Turning the life of the generations and the policy's decisions into events."""

from pydantic.alias_generators import to_snake

from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.driver.generation import Generation
from elastic_fsdp.cluster.policy.actions import Action, Stay
from elastic_fsdp.cluster.policy.faults import Fault
from elastic_fsdp.config import Config
from elastic_fsdp.observe.events import EventBus
from elastic_fsdp.text import count
from elastic_fsdp.training import reports


class Reporter:
    def __init__(self, config: Config, bus: EventBus, sizes: tuple[int, ...]) -> None:
        self.cause = "start"  # Why the next generation will start.
        self.trained = False
        self._bus = bus
        self._last_stay: tuple[int, str] | None = None
        self._stays_shown: set[str] = set()
        if sizes != config.world_sizes:
            bus.notice(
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

    def booting(self, generation: Generation, running: Generation | None) -> None:
        standby = running is not None and running.nodes == generation.nodes
        meanwhile = f" while training goes on with {running.size}" if running else ""
        message = "" if standby else f"starting {count(generation.size, 'worker')}{meanwhile}"
        self._bus.emit("boot", message, generation=generation.id, workers=generation.size, standby=standby)

    def ready(self, generation: Generation, seconds: float) -> None:
        pids = [worker.pid for _, worker in sorted(generation.workers.items())]
        nodes = [worker.node for _, worker in sorted(generation.workers.items())]
        self._bus.emit("ready", generation=generation.id, seconds=seconds, nodes=nodes, pids=pids)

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
        message = f"skipped step {report.step}: its loss or gradient is not finite" if report.skipped else ""
        memory = max((beat.memory for beat in generation.heartbeats.values()), default=0)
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
        self._bus.emit("retire", generation=generation.id, started=generation.start_index is not None)

    def relay(self, generation: Generation, rank: int, message: object) -> None:
        """Pass on a message that is for the user alone."""
        match message:
            case reports.Evaluated():
                values = ", ".join(
                    f"{name.removeprefix('eval/')} {value:.4g}" for name, value in message.metrics.items()
                )
                self._bus.emit("evaluation", f"evaluated step {message.step}: {values}", **vars(message))
            case reports.Notice():
                self._bus.notice(message.text)
            # A spare would only repeat what the recipe prints while it is being built.
            case messages.Output() if generation.start_index is not None or not self.trained:
                for line in message.lines:
                    self._bus.emit("output", f"[rank {rank}] {line}", rank=rank)
