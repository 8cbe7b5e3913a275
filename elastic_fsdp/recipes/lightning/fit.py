"""`Trainer.fit` as a training function: the hooks, in Lightning's order."""

import copy
import functools
import itertools
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor

from elastic_fsdp.data.build import Datasets
from elastic_fsdp.distributed.collectives import all_gather_object
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.recipe import Recipe
from elastic_fsdp.recipes.lightning import hooks
from elastic_fsdp.recipes.lightning.calls import Calls
from elastic_fsdp.recipes.lightning.data import Data, OnHost
from elastic_fsdp.recipes.lightning.effects import Effects, arrived, portable
from elastic_fsdp.recipes.lightning.manual import Action, Recorder, parameters_of, refuse, set_options
from elastic_fsdp.recipes.lightning.trainer import Clock, Trainer
from elastic_fsdp.training.job import Job
from elastic_fsdp.training.save_policy import is_due
from elastic_fsdp.training.step import Step


class Fit:
    def __init__(self, recipe: Recipe, data: Data, datasets: Datasets, job: Job) -> None:
        self._recipe = recipe
        self._datasets = datasets
        self._job = job
        self._module: Any = job.shard(recipe.model, blocks=recipe.blocks)
        self._trainer = trainer = Trainer(self._module, data)
        self._hparams: Any = self._module.hparams  # The first use makes them, which is not training's work.
        self._calls = Calls(self._module, trainer, job)
        self._hook = self._calls.hook
        self._validated: dict[str, float] | None = None  # The present weights' results.
        self._unzeroed: list[int] = []  # The optimizers whose gradients Lightning would keep for the next step.

    def run(self) -> None:
        job, trainer, calls, datamodule = self._job, self._trainer, self._calls, self._trainer.datamodule
        if datamodule is not None and trainer.data.first_state:  # It may have served an earlier generation.
            datamodule.load_state_dict(copy.deepcopy(trainer.data.first_state))
        with calls.attached():
            trainer.optimizers = list(self._recipe.optimizer(self._module))  # type: ignore[arg-type]
            job.track(**{f"optimizer {n}": each for n, each in enumerate(trainer.optimizers)}, lightning=self)
            job.track(**{f"scheduler {n}": each.scheduler for n, each in enumerate(trainer.lr_scheduler_configs)})
            if (length := trainer.data.length) and length % job.config.global_batch:
                calls.notify(
                    f"global_batch does not divide the {length:,} training samples. Where Lightning ends an epoch with "
                    "a short step, that step is filled up from the next epoch"
                )
            self._hook("on_fit_start")
            self._hook("on_train_start")
            evaluate = self._evaluate if self._datasets.evaluation else None
            for step in job.steps(self._datasets.train, collate=self._recipe.collate, evaluate=evaluate):
                self._train(step)
            self._finish()

    def state_dict(self) -> dict[str, Any]:
        trainer, calls = self._trainer, self._calls
        added = {}
        if "on_save_checkpoint" in calls.overridden:
            checkpoint = (given := self._checkpoint()) | {"state_dict": dict(given["state_dict"])}
            self._module.on_save_checkpoint(checkpoint)
            self._compare("on_save_checkpoint", given, checkpoint)
            added = {key: value for key, value in checkpoint.items() if key not in given}
        return {
            "clock": asdict(trainer.clock),
            "logs": (trainer.latest, calls.of_epoch.rows, calls.logged_metrics),
            "unzeroed": self._unzeroed,
            "datamodule": None if trainer.datamodule is None else trainer.datamodule.state_dict(),
            "checkpoint": added,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        trainer, calls = self._trainer, self._calls
        trainer.clock, self._unzeroed = Clock(**state["clock"]), state["unzeroed"]
        trainer.latest, calls.of_epoch.rows, calls.logged_metrics = state["logs"]
        if trainer.datamodule is not None and state["datamodule"]:
            trainer.datamodule.load_state_dict(state["datamodule"])
        if "on_load_checkpoint" in calls.overridden:
            checkpoint = (given := self._checkpoint()) | {"state_dict": dict(given["state_dict"])} | state["checkpoint"]
            self._module.on_load_checkpoint(checkpoint)
            self._compare("on_load_checkpoint", given, checkpoint)

    def _checkpoint(self) -> dict[str, Any]:
        clock, module = self._trainer.clock, self._module
        counts = {"epoch": clock.epoch, "global_step": clock.global_step}
        return counts | {"state_dict": module.state_dict(), "hyper_parameters": dict(self._hparams)}

    def _compare(self, hook: str, given: dict[str, Any], left: dict[str, Any]) -> None:
        before, after = ({k: id(v) for k, v in each.get("state_dict", {}).items()} for each in (given, left))
        if before != after:
            self._calls.notify(f"{hook} edits the checkpoint's state_dict, but the run keeps the module's own, whole")

    def _train(self, step: Step) -> None:
        job, trainer, calls, config = self._job, self._trainer, self._calls, self._job.config
        calls.step, clock = step, trainer.clock
        ends_epoch = clock.steps_left(config.global_batch, trainer.data.length) == 1
        if not clock.steps:
            self._hook("on_train_epoch_start")
        batches = self._walk(step)
        self._update(step, batches) if self._module.automatic_optimization else self._replay(batches)
        self._schedule("step", plateau=False)
        if ends_epoch:
            self._schedule("epoch", plateau=False)
        self._end_batch(batches[-1], config.micro_batches - 1)
        validates = is_due(step.number, config.eval_every) if config.eval_every else ends_epoch
        self._validated = self._validate() if validates and self._datasets.evaluation else None
        self._schedule("step", plateau=True)
        job.log(calls.results(calls.of_step))
        calls.of_step.rows = {}
        if ends_epoch:
            calls.results(calls.of_epoch)  # The hook may read them.
            self._hook("on_train_epoch_end")
        if ends_epoch or step.number == config.steps:
            job.log(calls.results(calls.of_epoch))
        if ends_epoch:
            calls.reset(calls.of_epoch)
            self._schedule("epoch", plateau=True)
        clock.advance(config.global_batch, trainer.data.length)
        if trainer.should_stop:
            job.stop()
        elif self._validated and not config.eval_every and step.number < config.steps:
            job._note_evaluation(self._validated)  # In all other cases `_evaluate` follows.

    def _evaluate(self) -> None:
        """The run's own evaluation. One that Lightning would not have made is only logged."""
        latest = dict(self._trainer.latest)
        self._job.log(self._validate() if self._validated is None else self._validated)
        self._trainer.latest = latest

    def _walk(self, step: Step) -> list[Effects]:
        """Those of all workers' micro-batches, in their order."""
        job, count, own = self._job, self._job.config.micro_batches, {}
        for index, batch in zip(itertools.count(job.rank, job.world_size), step, strict=False):
            self._go_to(min(index, count - 1))  # A filler repeats the last.
            own[index] = self._training_step(step, batch)
        everyone = all_gather_object({index: portable(each) for index, each in own.items() if index < count})
        return [everyone[index % job.world_size][index] for index in range(count)]

    def _training_step(self, step: Step, batch: Any) -> Effects:
        module, calls, batch_idx = self._module, self._calls, self._trainer.batch_idx
        batch = self._transfer(batch, 0)
        calls.recorder = recorder = Recorder(self._trainer)
        with calls.micro_batch("training_step", batch) as effects, recorder.running():
            if module.on_train_batch_start(batch, batch_idx) == -1:
                raise RecipeError("on_train_batch_start returns -1, but an epoch cannot be cut short; return None")
            output = self._recipe.loss(module, batch, batch_idx)  # type: ignore[call-arg]
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if not module.automatic_optimization:
                loss = refuse("has not called manual_backward") if recorder.loss is None else recorder.loss
            elif not isinstance(loss, Tensor):
                raise RecipeError(
                    f"training_step returned {output!r:.80}; return the loss, or a dict with the key 'loss'. To skip "
                    "a batch, return loss * 0, since all workers must run the backward pass"
                )
            scaled = loss / self._trainer.accumulate_grad_batches  # As the hooks get it from Lightning.
            module.on_before_backward(scaled)
        calls.recorder, effects.actions = None, recorder.actions
        if "on_train_batch_end" in calls.overridden:
            effects.output = dict(output) if isinstance(output, Mapping) else {} if output is None else {"loss": output}
            effects.output |= {"loss": scaled} if module.automatic_optimization else {}
        # With accumulation, Lightning counts a short micro-batch like any other.
        step.backward((loss, 1) if module.automatic_optimization else loss)
        return effects

    def _update(self, step: Step, batches: list[Effects]) -> None:
        """Automatic optimization."""
        trainer = self._trainer
        for index, effects in enumerate(batches):
            self._go_to(index)
            self._calls.apply(effects)
            for action in effects.actions:
                self._do(action)
            if effects is not batches[-1]:
                self._end_batch(effects, index)
        for optimizer in trainer.optimizers:
            closure = functools.partial(self._closure, optimizer, step, itertools.count())
            self._hook("optimizer_step", trainer.current_epoch, trainer.batch_idx, optimizer, closure)
        self._module.zero_grad()
        trainer.clock.global_step += 1

    def _closure(self, optimizer: Any, step: Step, calls: "itertools.count[int]") -> Tensor:
        if next(calls):
            raise RecipeError("optimizer_step runs its closure twice; for a second pass, write a training function")
        self._hook("on_before_optimizer_step", optimizer)
        self._hook("configure_gradient_clipping", optimizer, gradient_clip_val=None, gradient_clip_algorithm=None)
        return torch.tensor(step.metrics["loss"])

    def _replay(self, batches: list[Effects]) -> None:
        """Manual optimization: do once what each micro-batch has recorded."""
        optimizers = self._trainer.optimizers
        if any(effects.actions != batches[0].actions for effects in batches):
            refuse("does different things with its optimizers or schedulers in the micro-batches of one step")
        for effects in batches:
            self._calls.apply(effects)
        # The gradients appear where the module has asked for them.
        gradients = {p: p.grad for p in self._module.parameters()}
        self._module.zero_grad()
        for action in batches[0].actions:
            if action.kind == "backward":
                for parameter in gradients if action.number is None else parameters_of(optimizers[action.number]):
                    parameter.grad = gradients.get(parameter)
            else:
                self._do(action)
        kept = {n for n, each in enumerate(optimizers) if any(p.grad is not None for p in parameters_of(each))}
        self._unzeroed = sorted(kept.union(self._unzeroed))
        self._module.zero_grad()

    def _do(self, action: Action) -> None:
        trainer, (kind, number, arguments) = self._trainer, action
        assert number is not None
        if kind == "schedule":
            trainer.lr_scheduler_configs[number].scheduler.step(*arguments[0], **arguments[1])
            return
        optimizer = trainer.optimizers[number]
        if kind == "set":
            set_options(optimizer, *arguments)
        elif kind == "clip":
            trainer.strategy.clip_gradients(optimizer, *arguments)
        elif kind == "zero_grad":
            optimizer.zero_grad()
            self._unzeroed = [each for each in self._unzeroed if each != number]
        elif number in self._unzeroed:
            refuse("steps an optimizer on the gradients of an earlier training_step; leave that to global_batch")
        else:
            self._hook("on_before_optimizer_step", optimizer)
            optimizer.step()
            trainer.clock.global_step += 1

    def _end_batch(self, effects: Effects, index: int) -> None:
        config, trainer = self._job.config, self._trainer
        size = min(config.micro_batch, config.global_batch - index * config.micro_batch)
        output = arrived(Effects(output=effects.output), self._job.device).output
        self._hook("on_train_batch_end", output, _Elsewhere(), trainer.batch_idx, size=size)

    def _go_to(self, index: int) -> None:
        count = self._trainer.accumulate_grad_batches
        self._trainer.batch_idx = self._trainer.clock.steps * count + min(index, count - 1)

    def _schedule(self, interval: str, *, plateau: bool) -> None:
        trainer = self._trainer
        count = 1 + (trainer.batch_idx if interval == "step" else trainer.current_epoch)
        for config in trainer.lr_scheduler_configs if self._module.automatic_optimization else ():
            if (config.interval, config.reduce_on_plateau) != (interval, plateau) or count % config.frequency:
                continue
            metric = trainer.callback_metrics.get(config.monitor) if plateau else None
            if metric is not None or not plateau:
                self._hook("lr_scheduler_step", config.scheduler, metric)
            elif config.strict:
                raise RecipeError(
                    f"the {type(config.scheduler).__name__} monitors {config.monitor!r}, but the module has logged "
                    f"only {sorted(trainer.latest)} so far. Name one of those, or lower eval_every"
                )

    def _validate(self) -> dict[str, float]:
        module, trainer, calls = self._module, self._trainer, self._calls
        trainer.validating = True
        modes = {each: each.training for each in module.modules()}
        with torch.no_grad():
            for name in ("on_validation_model_eval", "on_validation_start", "on_validation_epoch_start"):
                self._hook(name)
            training = [each for each in modes if each.training]  # The hooks may have kept dropout on.
            for loader, dataset in enumerate(self._datasets.evaluation.values()):
                indices = itertools.count(self._job.rank, self._job.world_size)
                last = (len(dataset) - 1) // self._job.config.micro_batch
                run = functools.partial(self._validation_step, loader, (min(each, last) for each in indices), training)
                for effects in self._job.collect(dataset, run, collate=trainer.data.validation[loader].collate):
                    calls.apply(effects)
            calls.results(calls.of_validation)  # The hook may read them.
            self._hook("on_validation_epoch_end")
            results = calls.results(calls.of_validation)
            self._hook("on_validation_end")
            if "on_validation_model_train" in calls.overridden:
                self._hook("on_validation_model_train")
            else:
                for each, mode in modes.items():
                    each.training = mode
        calls.reset(calls.of_validation)
        trainer.validating = False
        return results

    def _validation_step(self, loader: int, indices: Any, training: list[Any], batch: Any) -> list[Effects]:
        module, several = self._module, len(self._datasets.evaluation) > 1
        for each in training:
            each.training = True
        batch = self._transfer(batch, loader)
        arguments = (batch, next(indices), *[loader] * several)
        with self._calls.micro_batch("validation_step", batch, f"/dataloader_idx_{loader}" * several) as effects:
            module.on_validation_batch_start(*arguments)
            output = module.validation_step(*hooks.accepted(module.validation_step, *arguments))
            module.on_validation_batch_end(output, *arguments)
        return [portable(effects)]

    def _transfer(self, batch: Any, loader: int) -> Any:
        if not isinstance(batch, OnHost):
            return batch
        batch, datamodule = batch.batch, self._trainer.datamodule
        own = hooks.overridden(datamodule) if datamodule is not None else ()
        before, move, after = (getattr(datamodule if name in own else self._module, name) for name in hooks.TRANSFER)
        with patch.object(datamodule, "trainer", self._trainer) if own else nullcontext():
            return after(move(before(batch, loader), self._job.device, loader), loader)

    def _finish(self) -> None:
        self._hook("on_train_end")
        self._hook("on_fit_end")
        stage, datamodule = hooks.fit_stage(self._module), self._trainer.datamodule
        if datamodule is not None:
            datamodule.teardown(stage=stage)
        self._hook("teardown", stage=stage)


class _Elsewhere:
    """The batch of `on_train_batch_end`, which all workers call for all micro-batches."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise RecipeError("on_train_batch_end uses its batch, which another worker has; return it from training_step")

    __getattr__ = __getitem__ = __iter__ = __len__ = _refuse
