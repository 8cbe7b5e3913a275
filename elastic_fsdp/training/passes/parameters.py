"""Lets a pass use parameters as a plain loop may: read them anywhere, write to them, and differentiate twice.

FSDP shows a block's parameters whole only while the block runs, and forgets what is written to them. For the rest of a
pass the block holds proxies, and an operation on one gathers a copy. Parameters that cannot be sharded always have a
copy. Writes follow the rule for buffers: every micro-batch starts from the step's values, and the first one's are kept.
"""

import functools
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from elastic_fsdp.config import Config
from elastic_fsdp.distributed.dtensor import fill, gathered, local
from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.distributed.mesh import data_parallel_group, data_parallel_rank
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.text import listing
from elastic_fsdp.training.batches import map_tensors, tensors_in
from elastic_fsdp.training.model.blocks import has_rows
from elastic_fsdp.training.model.calls import around_calls, whole_roots, without_inference_mode
from elastic_fsdp.training.model.proxy import Need, make_proxy
from elastic_fsdp.training.model.sharding import Place, ShardedModel, find_tensors, hook_beside_fsdp
from elastic_fsdp.training.passes.explain import user_line
from elastic_fsdp.training.passes.findings import Findings
from elastic_fsdp.training.passes.hooks import HOOK_METHODS, ParameterHooks
from elastic_fsdp.training.passes.order_check import OrderCheck, Stop
from elastic_fsdp.training.passes.writes import WriteWatch


@dataclass(eq=False)
class _Parameter:
    name: str
    sharded: nn.Parameter
    places: list[Place]
    proxy: nn.Parameter | None = None
    whole: WriteWatch | None = None  # FSDP's, from the first time that its unit ran.
    hooked: bool = False
    copy_hooked: bool = False

    @property
    def current(self) -> Any:
        module, attribute = self.places[0]
        return module._parameters[attribute]

    def install(self, tensor: Any) -> None:
        for module, attribute in self.places:
            module._parameters[attribute] = tensor  # As FSDP does: `setattr` is slow, and runs registration hooks.


class _BlockOutput(torch.autograd.Function):
    """The identity, as a block's last operation.

    FSDP gathers a block again when its output's gradient arrives. This result is no view, whose hook an operation in
    place would drop, and autograd comes to it before any other result of the block, such as an auxiliary loss.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, before_backward: Any) -> Tensor:
        return tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.before_backward = inputs[1]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        ctx.before_backward()
        return gradient, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Any) -> Tensor:
        return tangent


# torch asks for the signature in every call, which otherwise takes longer than the call.
vars(_BlockOutput.forward)["__signature__"] = inspect.signature(_BlockOutput.forward)


class Parameters:
    def __init__(
        self, sharded: ShardedModel, config: Config, order: OrderCheck, hooks: ParameterHooks, findings: Findings
    ) -> None:
        self.hooks = hooks
        self._sharded = sharded
        self._config = config
        self._order = order
        self._findings = findings
        clean = cleaner(sharded.model)
        found = find_tensors(sharded.model, nn.Module.named_parameters)
        by_id = {id(p): _Parameter(clean(name), cast(nn.Parameter, p), places) for name, (p, places) in found.items()}
        self._all = list(by_id.values())
        self._replicated = [parameter for parameter in self._all if not has_rows(parameter.sharded)]
        self._outermost: list[_Parameter] = []  # Those that are whole throughout a pass.
        self._in_blocks: list[_Parameter] = []
        for unit, places in sharded.units.items():
            members = [by_id[id(getattr(*place))] for place in places.values()]
            if unit in sharded.outermost:
                self._outermost += members
            else:
                self._in_blocks += members
                self._hook_block(unit, members)
        self._copies: dict[_Parameter, WriteWatch] = {}  # In the order in which this pass first read them.
        self._written: dict[_Parameter, Tensor] = {}  # This pass's values.
        self._kept: dict[_Parameter, Tensor] = {}  # Those of the step's first micro-batch.
        self._ran: set[_Parameter] = set()  # Those whose block has run in this pass.
        self._in_pass = False
        self._in_forward = False
        self._differentiated = False  # Whether this forward pass has had a backward pass inside it.
        self._resident = False  # Whether blocks stay whole until a pass has ended, as they do from then on.

    @property
    def has_writes(self) -> bool:
        return bool(self._kept)

    def begin(self) -> None:
        """Call before a step."""
        self._kept = {}
        self.hooks.collect()

    @contextmanager
    def forward(self) -> Iterator[None]:
        """Run a forward pass, once the root is whole. Call `end_pass` after the backward pass, if there is one."""
        self._in_pass = self._in_forward = True
        self._enter(self._outermost)
        self._hide(self._in_blocks)
        for parameter in self._replicated:
            parameter.install(self._copy(parameter, local(parameter.sharded).clone()))
        try:
            yield
        finally:
            self._in_forward = False
        self._note_writes(self._outermost)
        self._note_writes_to_copies(list(self._copies))
        if self._differentiated:
            self._differentiated = False
            for root in self._roots:
                root.set_requires_gradient_sync(True)

    def copy_gradients(self) -> dict[Tensor, Tensor | None]:
        """After the backward pass: the gradients that went past FSDP, by sharded parameter."""
        return {p.sharded: copy.tensor.grad for p, copy in self._copies.items() if p.sharded.requires_grad}

    def end_pass(self, index: int | None, count: int) -> None:
        """End one of `count` micro-batches. With no `index`, what it wrote is dropped."""
        if self._written and index is not None:
            self._report_writes(count)
        if index == 0:
            self._kept |= self._written  # A loss over the whole batch counts as the first too.
        if self._written or self._resident:
            self._sharded.reshard()
        for parameter in self._in_blocks:
            if parameter.current is parameter.proxy:
                parameter.install(parameter.sharded)
        for parameter in self._replicated:
            parameter.install(parameter.sharded)
        self._copies = {}
        self._written = {}
        self._ran = set()
        self._in_pass = False

    @torch.no_grad()
    def keep_writes(self) -> None:
        """Put what the first micro-batch wrote into every rank's shards. It is collective."""
        group = data_parallel_group()
        listed = [[(self._all.index(parameter), value.dtype) for parameter, value in self._kept.items()]]
        dist.broadcast_object_list(listed, group=group, group_src=0)
        for number, dtype in listed[0]:
            parameter = self._all[number]
            if data_parallel_rank() == 0:
                value = self._kept.pop(parameter).contiguous()
            else:
                value = torch.empty(parameter.sharded.shape, dtype=dtype, device=self._sharded.device)
            dist.broadcast(value, group=group, group_src=0)
            shard = local(parameter.sharded)
            old = shard.clone()
            fill(parameter.sharded, value)
            shard.copy_(old.where(old.to(dtype) == shard, shard))  # The rest keeps the bits that bf16 lacks.

    @contextmanager
    def whole_on_call(self) -> Iterator[None]:
        """Let code outside a pass call the models."""

        @contextmanager
        def call() -> Iterator[None]:
            self._order.reach(Stop("called a model", user_line()))
            with whole_roots(self._sharded):
                with self.forward():
                    yield
                self.end_pass(None, 1)

        with around_calls(self._sharded, call) as self.include_part:
            yield
        self._sharded.reshard()

    @property
    def _roots(self) -> Any:
        return self._sharded.roots

    def _hook_block(self, block: nn.Module, members: list[_Parameter]) -> None:
        entered_with: dict[_Parameter, Tensor] = {}

        substitutes: dict[_Parameter, Tensor] = {}  # What `torch.func.functional_call` has put in their place.

        def before_gathering(*_: Any) -> None:
            substitutes.clear()
            for each in members if self._in_forward else ():
                current, whole = each.current, each.whole and each.whole.tensor
                if current is not each.proxy and current is not each.sharded and current is not whole:
                    substitutes[each] = current
                if whole is not None and (self._resident or each in substitutes):
                    each.install(whole)  # FSDP does so only if the block is not whole already.
            if substitutes and self._config.activation_checkpointing and torch.is_grad_enabled():
                raise RecipeError(
                    f"{user_line()} runs a block with other tensors in the place of its parameters, which are gone "
                    "when the block is recomputed. Turn off activation_checkpointing"
                )
            if torch.is_inference_mode_enabled():
                with without_inference_mode():
                    cast(Any, block).unshard()

        def before(*_: Any) -> None:
            nonlocal entered_with
            if self._in_forward:
                self._ran.update(members)
                self._note_writes_to_copies(members)
                self._enter(members)
                entered_with = {each: self._written[each] for each in members if each in self._written}
                for parameter, substitute in substitutes.items():
                    parameter.install(substitute)

        def before_resharding(_: Any, __: Any, output: Any) -> Any:
            if not self._in_forward:
                return None
            self._note_writes(members)
            # A block that is recomputed makes its own writes again.
            written = entered_with if self._config.activation_checkpointing else self._written
            before_backward = functools.partial(self._before_backward, members, written)
            results = {id(tensor): tensor for tensor in tensors_in(output) if tensor.grad_fn}
            marked = {key: _BlockOutput.apply(tensor, before_backward) for key, tensor in results.items()}
            return map_tensors(output, lambda tensor: marked.get(id(tensor), tensor))

        def after(*_: Any) -> None:
            if self._in_forward:
                self._hide(members)
                for parameter in list(substitutes):
                    parameter.install(substitutes.pop(parameter))

        # The user's own hooks count as part of the block.
        hook_beside_fsdp(block, "before gathering", before_gathering)
        hook_beside_fsdp(block, "after gathering", before)
        hook_beside_fsdp(block, "before freeing", before_resharding)
        block.register_forward_hook(torch.compiler.disable(after))

    def _enter(self, members: list[_Parameter]) -> None:
        """Begin to watch parameters that FSDP has just made whole."""
        for parameter in members:
            tensor = parameter.current
            if parameter.whole is None or parameter.whole.tensor is not tensor:
                vars(tensor).update(vars(parameter.sharded))
                parameter.whole = WriteWatch(tensor)
                self._take_hooks_of(tensor, parameter)
                parameter.hooked = False
            if parameter.name in self.hooks:
                self._attach_hooks(parameter)
            if parameter in self._written:
                parameter.whole.set(self._written[parameter])
            parameter.whole.reset()

    def _take_hooks_of(self, tensor: Tensor, parameter: _Parameter) -> None:
        """Have the hooks that a pass registers on `tensor` join the others, and so outlive it."""

        def register(method: str, hook: Any) -> Any:
            handle = getattr(parameter.sharded, method)(hook)
            self.hooks.collect([parameter.name])
            self._attach_hooks(parameter)
            return handle

        vars(tensor).update({method: functools.partial(register, method) for method in HOOK_METHODS})

    def _attach_hooks(self, parameter: _Parameter) -> None:
        if parameter.whole and not parameter.hooked and parameter.whole.tensor.requires_grad:
            self.hooks.attach(parameter.name, parameter.whole.tensor)
            parameter.hooked = True
        if (copy := self._copies.get(parameter)) and not parameter.copy_hooked and copy.tensor.requires_grad:
            self.hooks.attach(parameter.name, copy.tensor)
            parameter.copy_hooked = True

    def _hide(self, members: list[_Parameter]) -> None:
        """Put proxies in the place of shards."""
        for parameter in members:
            if parameter.current is parameter.sharded:
                if parameter.proxy is None:
                    self._make_proxy(parameter)
                parameter.install(parameter.proxy)

    @without_inference_mode()
    def _make_proxy(self, parameter: _Parameter) -> None:
        like = parameter.sharded
        stand_in = torch.empty((), dtype=like.dtype, device=self._sharded.device).expand(like.shape)
        resolve = functools.partial(self._resolve, parameter)
        parameter.proxy = make_proxy(nn.Parameter(stand_in, like.is_floating_point()), parameter.name, resolve)
        self._take_hooks_of(parameter.proxy, parameter)

    def _resolve(self, parameter: _Parameter, need: Need) -> Tensor:
        if need == "metadata" or not self._in_pass:
            return parameter.sharded
        if parameter.whole and parameter.current is parameter.whole.tensor:
            return parameter.whole.tensor  # The proxy was taken earlier, and the block is running now.
        if need == "graph" and parameter in self._ran and parameter.whole:
            if parameter in self._copies:
                raise RecipeError(
                    f"{user_line()} differentiates by {parameter.name}, which the pass uses both inside and outside "
                    "its block. Leave that block out of blocks="
                )
            return parameter.whole.tensor
        if parameter not in self._copies:
            self._gather(parameter)
        return self._copies[parameter].tensor

    @without_inference_mode()
    @torch.no_grad()
    def _gather(self, parameter: _Parameter) -> None:
        line = user_line()
        self._order.reach(Stop(f"read {parameter.name}", line))
        self._findings.add(
            f"read at {line}",
            f"{line} uses {parameter.name} outside its block. Each parameter that is used so is gathered once more, "
            "and stays whole until the micro-batch ends. If memory is short, do that work inside the block, in the "
            "optimizer, or on the shards in the loop or in an extra's after_step",
        )
        value = self._written.get(parameter, gathered(parameter.sharded))
        in_bf16 = self._config.precision == "bf16" and not hasattr(parameter.places[0][0], "running_mean")
        dtype = torch.bfloat16 if in_bf16 and value.is_floating_point() else value.dtype
        self._copy(parameter, value.to(dtype, copy=True))

    @without_inference_mode()
    def _copy(self, parameter: _Parameter, value: Tensor) -> nn.Parameter:
        value = value.clone() if value.is_inference() else value
        copy = nn.Parameter(value.detach().to(self._sharded.device), parameter.sharded.requires_grad)
        vars(copy).update(vars(parameter.sharded))
        self._copies[parameter] = WriteWatch(copy)
        self._take_hooks_of(copy, parameter)
        parameter.copy_hooked = False
        if parameter.name in self.hooks:
            self._attach_hooks(parameter)
        return copy

    def _note_writes(self, members: list[_Parameter]) -> None:
        for parameter in members:
            if parameter.whole and parameter.whole.written():
                self._written[parameter] = parameter.whole.tensor.detach().clone()
                parameter.whole.move_back()
                if parameter in self._copies:
                    self._copies[parameter].set(self._written[parameter])

    def _note_writes_to_copies(self, members: list[_Parameter]) -> None:
        for parameter in members if self._copies else ():
            if (copy := self._copies.get(parameter)) and copy.written():
                if parameter in self._ran and copy.replaced() and copy.tensor.requires_grad and torch.is_grad_enabled():
                    self._findings.add(
                        "replaced data",
                        f"the pass assigns to the .data of {parameter.name} after its block has run. The backward "
                        "pass uses the new values, where a plain loop may use the old ones. To run a block with "
                        "other weights, use torch.func.functional_call",
                    )
                self._written[parameter] = copy.tensor.detach()
                copy.reset()

    def _before_backward(self, members: list[_Parameter], written: dict[_Parameter, Tensor]) -> None:
        """Run once FSDP has gathered a block for its backward pass."""
        for parameter in members if written else ():
            if parameter in written and parameter.whole:
                parameter.whole.set(written[parameter])
        if self._in_forward and not self._differentiated:
            # A gradient penalty. FSDP must not take this for the step's backward pass, nor free what the graph of
            # the gradient refers to.
            self._differentiated = self._resident = True
            for root in self._roots:
                root.set_requires_gradient_sync(False)
                root.set_reshard_after_backward(False)
                root.set_reshard_after_forward(False)
            self._findings.add(
                "gradient penalty",
                "the loss differentiates through the model, so every block stays whole until its micro-batch ends, "
                "and each worker needs room for all of the weights",
            )

    def _report_writes(self, count: int) -> None:
        names = listing([parameter.name for parameter in self._written], 3)
        advice = "Write to them in the loop or in an extra's after_step instead"
        if count > 1:
            self._findings.add(
                "writes",
                f"the forward pass writes to the parameters {names}. Every micro-batch starts from the step's values, "
                f"and only the first one's writes are kept, where a plain loop would keep all. {advice}",
            )
        if any(value.dtype != parameter.sharded.dtype for parameter, value in self._written.items()):
            self._findings.add(
                "rounded writes",
                f"the forward pass writes to the parameters {names} while they are in bf16, which rounds small "
                f"updates away. {advice}",
            )
