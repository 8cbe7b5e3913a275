"""What a training function is given."""

import functools
import re
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from elastic_fsdp.config import Config
from elastic_fsdp.data.build import checked_evaluation, checked_training
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.distributed.mesh import global_rank, world_size
from elastic_fsdp.distributed.seeding import remember_generators, seed_all
from elastic_fsdp.errors import ConfigError, RecipeError
from elastic_fsdp.training.engine import Engine
from elastic_fsdp.training.host import Host
from elastic_fsdp.training.loop_watch import LoopWatch
from elastic_fsdp.training.media import Media
from elastic_fsdp.training.model.blocks import Blueprint
from elastic_fsdp.training.model.calls import without_inference_mode
from elastic_fsdp.training.model.factory import build_model, construct, without_ddp
from elastic_fsdp.training.model.sharding import prepare
from elastic_fsdp.training.outputs import Folded, Joined
from elastic_fsdp.training.passes.explain import user_line
from elastic_fsdp.training.passes.order_check import LEFT, Stop
from elastic_fsdp.training.step import Step
from elastic_fsdp.training.step_metrics import checked_metrics
from elastic_fsdp.training.tracked import Tracked
from elastic_fsdp.training.whole_batch import WholeBatch

M = TypeVar("M", bound=nn.Module)

_SHARDED = "_elastic_fsdp_sharded"  # Marks a model, which may outlive its job.
_current: ContextVar["Job"] = ContextVar("job")


# These two unwind the user's function, which must not be able to catch them by accident.
class Halt(BaseException):
    """The generation has halted before the run's end."""


class NeedsInitialValues(BaseException):
    """The function has used values that a resume does not otherwise work out, so it must be called again."""


def current_job() -> "Job":
    """For a recipe's code, which is not given the job."""
    if (job := _current.get(None)) is None:
        raise RecipeError(f"{user_line()} needs the running job, but runs before the workers have one")
    return job


class Job:
    """One worker's handle on the run. All workers make the same calls, in the same order."""

    config: Config
    """The job's settings."""
    device: torch.device
    """This worker's device, on which the models and the micro-batches are."""
    rank: int
    """This worker's number, from 0. It may be another after each change of the cluster."""
    world_size: int
    """The present number of workers. On another, the function is called again from its top."""

    def __init__(self, engine: Engine, host: Host, *, own_loop: bool, fills: bool = True) -> None:
        """`own_loop` says that the user has written it. `fills` gives models their initial values, also on a resume."""
        self.config = engine.config
        self.device = engine.device
        self.rank = global_rank()
        self.world_size = world_size()
        self._engine = engine
        self._host = host
        self._fills = fills
        self._watch = LoopWatch(engine) if own_loop else None
        engine.watch = self._watch or engine.watch
        self._tracked = Tracked()
        self._media = Media(host.control.send)
        self._after_set_up: Callable[[], None] = lambda: None
        self._loop: Generator[Step | None, None, None] | None = None  # The host's.
        self._began = False  # Whether `steps` has been called.
        self._ended = False  # Whether the host's loop has made its last step.
        self._left = False  # Whether the function has left its own.

    @property
    def step(self) -> int:
        """The number of steps that the run has completed. It is known once the loop has begun."""
        self._refuse_before_loop("job.step")
        return self._engine.step

    def shard(
        self,
        model: M | Callable[[], M],
        *,
        name: str | None = None,
        blocks: Callable[[Any], Iterable[nn.Module]] | None = None,
    ) -> M:
        """Shard a model over the workers, move it to the device, and have it saved. Returns the same module.

        Args:
            model: The module, or a function that builds it, for which a node's workers can take turns.
            name: With several models, the prefix of this one's tensors in a checkpoint. By default 0, 1 and so on.
            blocks: Lists the modules to shard one by one, as `Recipe.blocks` does.
        """
        engine = self._engine
        self._refuse_late("job.shard")
        name = str(len(engine.models)) if name is None else name
        if name in engine.models or not re.fullmatch(r"\w+", str(name)) or hasattr(nn.ModuleDict(), name):
            raise RecipeError(f"job.shard cannot name a model {name!r}; give each its own word, such as 'teacher'")
        if not callable(model):
            raise RecipeError(f"job.shard takes a torch.nn.Module or a function that builds one, not {model!r:.80}")
        assert self._watch
        with self._watch.paused():
            if isinstance(model, nn.Module):
                factory, prepared = None, prepare(_unused(without_ddp(model)), self.config)
            else:
                factory = functools.partial(_build_again, model, self._generators())
                prepared = build_model(factory, self.config, engine.local_rank, engine.local_world, engine.notify)
            put_back = self._generators()  # The next model must be the same, whatever this one needs.
            engine.add_model(name, prepared, Blueprint(factory, blocks))
            vars(prepared.model)[_SHARDED] = True
            if self._fills:
                engine.fill_models()
            elif engine.warm_start.applies_to(engine.models[name]):
                self._watch.note_blank(engine.models[name])
            put_back()
        return cast(M, prepared.model)

    def track(self, **objects: Any) -> None:
        """Have objects saved with the models, and restored when the loop begins.

        They are optimizers, schedulers, and anything else with `state_dict` and `load_state_dict`. A dict, a list,
        a tensor or a random generator is restored in place.
        """
        self._refuse_late("job.track")
        self._tracked.add(objects, self._models())

    def steps(
        self,
        data: Any,
        *,
        collate: Callable[[list[Any]], Any] | None = None,
        evaluate: Callable[[], object] | None = None,
    ) -> Iterator[Step]:
        """Restore the run, and yield its remaining steps. Snapshots, saves and resizes happen between two of them.

        Args:
            data: Anything with `__len__` and `__getitem__`, a `Mixture` or a `Stream`.
            collate: Joins samples into a micro-batch. The default is torch's `default_collate`.
            evaluate: Is called every `eval_every` steps and after the last one. It calls `job.evaluate` or `job.log`.
        """
        engine, watch = self._engine, self._watch
        if self._began or not watch:
            raise RecipeError(
                "job.steps was called a second time, but its one loop runs through all epochs. For what happens once "
                "in each, look at step.epoch"
            )
        if not engine.models:
            raise RecipeError("job.steps was called, but no model is sharded; write model = job.shard(model) before it")
        if evaluate is None and (name := self.config.needs_evaluation):
            raise ConfigError(f"{name} is set, but job.steps has no evaluate=; add it, or leave {name} out")
        self._began = True
        watch.stop()
        self._after_set_up()
        if any(all_gather_object(watch.used_blanks)):
            raise NeedsInitialValues
        data = checked_training(data, "job.steps was given")
        engine.open_data(data, collate, self._host.terms)
        self._host.settle(data, engine.loader)
        engine.join_models()
        engine.add_optimizers(self._tracked.optimizers, self._tracked.schedule_of)
        watch.note_optimizers(engine.optimizers.optimizers)
        engine.build_extras = functools.partial(self._tracked.extras, self._models())
        engine.evaluation = evaluate and functools.partial(self._call_back, evaluate)
        self._tracked.find_strays()
        return self._steps()

    def evaluate(
        self,
        data: Any,
        loss: Callable[[Any], Any],
        *,
        name: str = "",
        collate: Callable[[list[Any]], Any] | None = None,
        embed: Callable[[Any], Any] | None = None,
        raw: bool = False,
    ) -> dict[str, float]:
        """Run `loss(batch)` over a whole dataset, in evaluation mode, and log the means as `eval/NAME/METRIC`.

        `loss` returns what `step.backward` takes. The result, without `eval/`, is the same on all workers.
        With `embed`, it gets batches of a step's size, as `step.whole(embed)` gives them. `collate` and `raw` are
        as in `collect`.
        """
        engine = self._engine
        with self._evaluating("job.evaluate"):
            began = time.perf_counter()
            batches = engine.loader.eval_batches(checked_evaluation(data, name, "job.evaluate"), collate)
            passes = embed and WholeBatch(engine.runner, embed).of_set
            with engine.evaluation_weights(raw=raw):
                # With no watch, this is a recipe's loss, which runs the same blocks on all ranks, as in training.
                means = engine.runner.evaluate(batches, loss, passes, may_decode=self._watch is not None)
            metrics = {f"{name}/{key}" if name else key: value for key, value in means.items()}
            engine.note_evaluation(metrics, began)
        return metrics

    def collect(
        self,
        data: Any,
        function: Callable[[Any], Any],
        *,
        collate: Callable[[list[Any]], Any] | None = None,
        into: Any = None,
        raw: bool = False,
    ) -> Any:
        """Run `function(batch)` over a whole dataset, in evaluation mode, and join its outputs in the set's order.

        The result is on the CPU, and the same on all workers. `function` may decode, as `generate()` does.

        Args:
            collate: Joins samples into a micro-batch. The default is that of the training data.
            into: A metric, with `update` and `compute`, which takes the outputs as they come. Its value is returned.
            raw: Take the weights themselves, and not their `weight_average`.
        """
        engine = self._engine
        with self._evaluating("job.collect"):
            began = time.perf_counter()
            batches = engine.loader.eval_batches(checked_evaluation(data, "", "job.collect"), collate)
            outputs = Joined(batches, function) if into is None else Folded(batches, function, into, self.config.seed)
            # A decoder's many shapes would use up the compiler's allowance, and training would then run eagerly.
            eager = torch.compiler.set_stance("force_eager") if self.config.compile else nullcontext()
            with eager, engine.evaluation_weights(raw=raw):
                means = engine.runner.evaluate(outputs.batches, outputs.run, is_loss=False)
            result = outputs.result()
            engine.note_evaluation(means, began)
        return result

    def log(self, metrics: Mapping[str, Any], *, weight: Any = None) -> None:
        """Log numbers. In a micro-batch they are its means, which count by its samples or else by `weight`.

        Elsewhere rank 0's are taken: as metrics of the step, or after it as `eval/NAME`.
        """
        engine = self._engine
        self._refuse_before_loop("job.log")
        if not isinstance(metrics, Mapping):
            raise RecipeError(f"job.log takes a dict of numbers by name, not a {type(metrics).__name__}")
        if engine.runner.in_pass:
            engine.runner.log(metrics, weight)
        elif weight is not None:
            raise RecipeError("job.log takes a weight only in a micro-batch, since elsewhere nothing is averaged")
        elif engine.current and not self._left:
            engine.current._log({name: float(value) for name, value in checked_metrics(metrics).items()})
        else:
            self._note_evaluation(metrics)

    def log_text(self, name: str, text: str | Sequence[str]) -> None:
        """Log a string or several for the present step, outside a micro-batch. Rank 0's are taken."""
        step = self._step_of_sample("job.log_text")
        if self.rank == 0:
            self._media.text(step, self._engine.in_set(name), text)

    def log_image(self, name: str, image: Any) -> None:
        """As `log_text`, for a PIL image, a tensor or array of uint8 or of floats in [0, 1], or a batch of those."""
        step = self._step_of_sample("job.log_image")
        if self.rank == 0:
            self._media.image(step, self._engine.in_set(name), image)

    def stop(self) -> None:
        """End the run with this step, as `break` does. It is then finished."""
        self._refuse_before_loop("job.stop")
        if self._engine.current:
            self._engine.current._refuse_in_walk("leaves the loop")
        self._engine.runner.order_check.reach(LEFT)
        self._engine.stopping = True

    # The rest is for the engine.

    def _steps(self) -> Iterator[Step]:
        self._began = True
        self._loop = self._host.steps(self._engine)
        while step := self._advance():
            try:
                yield step
            except GeneratorExit:  # By `break`, or by an exception, after which nothing may be saved.
                self._left = True
                self._host.control.note("evaluate")
                raise

    def _advance(self) -> Step | None:
        """Run the host's loop up to its next step, or to where the code after the loop belongs."""
        assert self._loop
        watch = self._watch
        if watch:
            watch.stop()
            self._tracked.refuse_strays()
        step = next(self._loop, Halt)
        if step is Halt:
            raise Halt
        self._ended = step is None
        self._media.restored(new_run=not self._host.resumes)
        if watch:
            watch.before_write = step._before_update if isinstance(step, Step) else lambda: None
            watch.start()
        return cast(Step | None, step)

    @contextmanager
    def _running(self) -> Iterator[None]:
        """Call the function in this block. Once it has returned, the host ends the run."""
        token = _current.set(self)
        try:
            if self._watch:
                self._watch.start()
            yield
            if self._loop is None:
                raise RecipeError("the training function has returned without a loop over job.steps(data)")
            if not self._ended:
                self._left = True
                self._leave()
            if self._watch:
                self._watch.stop()
            next(self._loop, None)
        finally:
            _current.reset(token)
            self._engine.drop_step()
            if self._watch:
                self._watch.close()
            if self._loop:
                self._loop.close()

    def _leave(self) -> None:
        """Complete the step in which the function has left its loop."""
        if self._left and not self._ended:
            self.stop()
            self._left = False
            self._advance()

    @contextmanager
    def _evaluating(self, call: str) -> Iterator[None]:
        engine = self._engine
        self._refuse_before_loop(call)
        if engine.runner.in_pass:
            raise RecipeError(f"{call} was called inside a micro-batch; call it after `for batch in step`")
        self._leave()
        if self._watch:
            engine.runner.order_check.reach(Stop(f"called {call}", user_line()))
        put_back = self._generators()
        with engine.watch.paused(), without_inference_mode(), self._untimed():
            yield
        put_back()  # Each rank has seeded them for other micro-batches.

    @contextmanager
    def _untimed(self) -> Iterator[None]:
        """For work that may take much longer than a step, and is no hang."""
        control = self._host.control
        activity = control.activity[0]
        control.enter("evaluate")
        yield
        control.enter(activity)

    def _call_back(self, function: Callable[[], object]) -> None:
        """Run the user's evaluation, which is watched as a loop's own code is, in a recipe too."""
        engine, before = self._engine, (self._watch, self._engine.watch)
        seed_all(self.config.seed, engine.step, 0, "after a step")
        self._watch = engine.watch = watch = self._watch or LoopWatch(engine)
        try:
            with watch.running():
                function()
        finally:
            watch.close()
            self._watch, engine.watch = before

    def _step_of_sample(self, call: str) -> int | None:
        """It takes no collective, so rank 0 may log alone."""
        engine = self._engine
        if not self._began:
            return None
        if engine.runner.in_pass:
            raise RecipeError(
                f"{user_line()} calls {call} inside a micro-batch, but which of those rank 0 gets depends on the "
                "number of workers. Log after the loop over the batches, or in the evaluation"
            )
        return engine.step + bool(engine.current and (engine.current._walks or not self._left))

    def _note_evaluation(self, metrics: Mapping[str, Any]) -> None:
        self._engine.note_evaluation({name: float(value) for name, value in checked_metrics(metrics, ()).items()})

    def _models(self) -> list[nn.Module]:
        return [sharded.model for sharded in self._engine.models.values()]

    def _generators(self) -> Callable[[], None]:
        return remember_generators(cuda=self.device.type == "cuda")

    def _refuse_late(self, call: str) -> None:
        if self._began or not self._watch:
            raise RecipeError(
                f"{user_line()} calls {call} after job.steps has restored the run, so this state would never be "
                "restored. Call it before the loop, also for what only a later phase uses"
            )

    def _refuse_before_loop(self, call: str) -> None:
        if self._loop is None:
            raise RecipeError(
                f"{user_line()} uses {call} before the loop over job.steps, which is what restores the run. Move it "
                "into the loop; for the initial weights, put it under `if step.number == 1`, ahead of the micro-batches"
            )


def _build_again(factory: Callable[[], nn.Module], reset_generators: Callable[[], None]) -> nn.Module:
    reset_generators()
    return _unused(construct(factory, "the function that job.shard is given"))


def _unused(model: nn.Module) -> nn.Module:
    if any(_SHARDED in vars(module) for module in model.modules()):
        raise RecipeError(
            "job.shard was given a model that it has sharded before. Shard each model once, and build it inside the "
            "training function, which is called again after each change"
        )
    managed = {id(p) for module in model.modules() if isinstance(module, FSDPModule) for p in module.parameters()}
    if any(isinstance(p, DTensor) and id(p) not in managed for p in model.parameters()):
        raise RecipeError(
            "job.shard was given a model that has parameters of a sharded one. Put models that share parameters into "
            "one module, such as a ModuleDict, and shard that"
        )
    return model
