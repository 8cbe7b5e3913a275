"""The user's hooks on parameters, run on the whole parameters that get each micro-batch's gradient."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from elastic_fsdp.errors import RecipeError
from elastic_fsdp.text import listing
from elastic_fsdp.training.passes.findings import Findings

# Nothing public lists the hooks of a tensor or a module.
_ON_GRADIENT = "_backward_hooks"
_AFTER_ACCUMULATION = "_post_accumulate_grad_hooks"
_ON_MODULES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
HOOK_METHODS = ("register_hook", "register_post_accumulate_grad_hook")


class ParameterHooks:
    def __init__(self, model: nn.Module, parameters: Mapping[str, Tensor]) -> None:
        # The hooks see gradients that are divided by this, as they are in a plain loop. With None they do not run.
        self.divisor: float | None = None
        self._parameters = parameters
        self._on_modules = [vars(module)[kind] for module in model.modules() for kind in _ON_MODULES]
        # By parameter and kind, torch's own dictionaries, from which a handle can still remove its hook.
        self._hooks: dict[str, dict[str, list[Mapping[int, Callable[..., Any]]]]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._hooks

    def count(self) -> int:
        """The number of hooks on the model's modules, and of those that have been collected."""
        on_parameters = (hooks for kinds in self._hooks.values() for each in kinds.values() for hooks in each)
        return sum(map(len, self._on_modules)) + sum(map(len, on_parameters))

    def collect(self, names: Iterable[str] | None = None) -> None:
        """Take the hooks off the sharded parameters, where they would never run, or run on partial sums."""
        for name in self._parameters if names is None else names:
            parameter = self._parameters[name]
            for kind in (_ON_GRADIENT, _AFTER_ACCUMULATION):
                if hooks := getattr(parameter, kind):
                    kinds = self._hooks.setdefault(name, {_ON_GRADIENT: [], _AFTER_ACCUMULATION: []})
                    kinds[kind] = [*filter(None, kinds[kind]), hooks]
                    setattr(parameter, kind, None)

    def attach(self, name: str, whole: Tensor) -> None:
        # The tensor's own methods would take these for the user's.
        Tensor.register_hook(whole, lambda gradient: self._on_gradient(name, gradient))
        # The garbage collector cannot see through a post-accumulate hook, so a cycle would hold the model for good.
        hooks = weakref.proxy(self)
        Tensor.register_post_accumulate_grad_hook(whole, lambda tensor: hooks._after_accumulation(name, tensor))

    def report(self, findings: Findings, *, count: int, loss_is_mean: bool) -> None:
        """Say where the hooks of a step of `count` micro-batches see other gradients than in a plain loop."""
        if self._hooks and not loss_is_mean:
            findings.add(
                "hooks on sums",
                f"the hooks on {listing(self._hooks, 3)} see the gradient of each micro-batch's summed loss, before "
                "it is divided by the step's weight. That matters to a threshold, and not to a mask",
            )
        if count > 1 and (names := [name for name in self._hooks if self._of(name, _AFTER_ACCUMULATION)]):
            findings.add(
                "hooks after accumulation",
                f"the post-accumulate hooks on {listing(names, 3)} see each micro-batch's gradient alone, and not "
                "the sum so far. To work on a step's gradient, use optimizer.register_step_pre_hook",
            )

    def _of(self, name: str, kind: str) -> list[Callable[..., Any]]:
        return [hook for hooks in self._hooks[name][kind] for hook in hooks.values()]

    def _on_gradient(self, name: str, gradient: Tensor) -> Tensor | None:
        if self.divisor is None:
            return None
        shown = result = gradient.to(self._parameters[name].dtype) / self.divisor
        for hook in self._of(name, _ON_GRADIENT):
            if (returned := hook(result)) is not None:
                result = returned
        # A hook that only looks must not cost a rounding.
        return None if result is shown and not shown._version else (result * self.divisor).to(gradient.dtype)

    def _after_accumulation(self, name: str, whole: Tensor) -> None:
        gradient, hooks = whole.grad, self._of(name, _AFTER_ACCUMULATION)
        if self.divisor is None or gradient is None or not hooks:
            return
        shown = whole.grad = gradient / self.divisor
        for hook in hooks:
            hook(whole)
        if whole.grad is None:
            raise RecipeError(
                f"a hook on {name} clears its gradient, as an optimizer does that steps in the backward pass, where "
                "the gradient is not yet summed over the workers. Step it in the loop, or use Recipe.optimizer"
            )
        whole.grad = gradient if whole.grad is shown and not shown._version else whole.grad * self.divisor
