"""The life of one rank in one generation: build, restore, train or evaluate, and do as the driver says."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace

from elastic_fsdp.checkpoint.io.reader import Checkpoint
from elastic_fsdp.checkpoint.run.records import Commit
from elastic_fsdp.cluster import messages
from elastic_fsdp.cluster.worker.data_terms import DataTerms, settled
from elastic_fsdp.data.terms import under
from elastic_fsdp.distributed.mesh import global_rank, world_size
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.recipe import Program, Recipe
from elastic_fsdp.storage import Storage
from elastic_fsdp.storage.hub import commits_in
from elastic_fsdp.text import count
from elastic_fsdp.training import loop
from elastic_fsdp.training.control import Control
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.program import run_program
from elastic_fsdp.training.recipe_loop import Supplies
from elastic_fsdp.training.reports import Halted
from elastic_fsdp.training.saver import Keeper, Saver
from elastic_fsdp.training.step import Step


def serve(
    program: Program,
    engine: Engine,
    supplies: Supplies | None,
    join: messages.Join,
    control: Control,
    keeper: Keeper,
    open_snapshot: Callable[[messages.FromSnapshot], Checkpoint],
    on_built: Callable[[], None],
) -> None:
    """Return once the rank has halted."""
    config, source = engine.config, join.source
    saved = None
    if isinstance(source, Commit):
        saved = Checkpoint.open(Storage(config.run).child(source.directory), source.checksum)

    def steps(engine: Engine) -> Generator[Step | None, None, None]:
        on_built()
        control.enter("restore")
        engine.loader.left_out = join.skip
        checkpoint = open_snapshot(source) if isinstance(source, messages.FromSnapshot) else saved
        if checkpoint:
            engine.restore(checkpoint)
        else:
            _initialize(engine, control)
        history = checkpoint.manifest.info.get("history") if checkpoint else None
        frozen = checkpoint.manifest.frozen_keys if checkpoint else []
        del checkpoint  # A snapshot's buffers would stay mapped, and so in memory, for the whole generation.
        if join.rank == 0:
            control.send(messages.Restored(engine.step, history))
        paced, on_cpu = config.snapshot_every is None, engine.device.type == "cpu"
        with closing(Saver(engine, keeper, control, paced=paced, on_cpu=on_cpu, frozen=frozen)) as saver:
            yield from loop.steps(engine, config, control, saver)

    def evaluation(engine: Engine) -> Generator[Step | None, None, None]:
        assert saved
        on_built()
        _evaluate(engine, saved, control)
        yield from ()  # No step, and not the code after the user's loop.

    engine.trains = not join.only_evaluates
    host = Host(steps if engine.trains else evaluation, resumes=source is not None, control=control)
    if not isinstance(program, Recipe):
        data = DataTerms(join, saved, config, control)
        host = replace(host, terms=data.terms, settle=data.settle if engine.trains else host.settle)
    run_program(program, engine, host, supplies)


def _evaluate(engine: Engine, checkpoint: Checkpoint, control: Control) -> None:
    if not engine.has_eval:
        raise ConfigError(
            "there is no evaluation to run, since job.steps has no evaluate=. Move the function's evaluation into a "
            "function of its own, and write job.steps(data, evaluate=that)"
        )
    control.enter("restore")
    engine.restore(checkpoint)
    engine.notify(f"evaluating step {engine.step} on {count(world_size(), 'worker')}")
    control.enter("evaluate")
    engine.evaluate()
    for report in engine.take_evaluations() if global_rank() == 0 else ():
        control.send(report)
    control.enter("idle")
    control.send(Halted(engine.step))


def _initialize(engine: Engine, control: Control) -> None:
    """Start a new run. Only the workers know a model's `initial_weights`, so they tell the driver of their commits."""
    with under(terms := engine.loader.terms):
        engine.initialize()
    if global_rank() == 0 and terms.fingerprint and commits_in(terms.kept):
        control.send(settled(terms, {**terms.fingerprint, "kept": terms.kept}))
