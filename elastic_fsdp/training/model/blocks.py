"""Which modules are sharded one by one, and which models cannot be sharded at all."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from elastic_fsdp.distributed.fqn import cleaner
from elastic_fsdp.errors import RecipeError
from elastic_fsdp.text import listing


@dataclass(frozen=True)
class Blueprint:
    """What is known of a model besides the module itself."""

    factory: Callable[[], nn.Module] | None  # Each call builds the same model.
    blocks: Callable[[Any], Iterable[nn.Module]] | None = None
    called_once: bool = False  # Whether each pass is known to call the model, and none of its parts, exactly once.


def check_model(model: nn.Module) -> None:
    """Refuse, by name, what FSDP would fail on later."""
    clean = cleaner(model)
    named = {clean(name): parameter for name, parameter in model.named_parameters()}
    if not named:
        raise RecipeError("the model has no parameters, so there is nothing to train")
    if lazy := [name for name, p in named.items() if isinstance(p, nn.UninitializedParameter)]:
        raise RecipeError(f"{listing(lazy)} have no shape yet; run one forward pass where the model is built")
    embeddings = nn.Embedding | nn.EmbeddingBag
    if sparse := [clean(path) for path, m in model.named_modules() if isinstance(m, embeddings) and m.sparse]:
        raise RecipeError(f"FSDP cannot reduce sparse gradients: {listing(sparse)}. Pass sparse=False")


def has_rows(parameter: Tensor) -> bool:
    """Whether FSDP can shard it. Every rank holds the others whole."""
    return parameter.dim() > 0 and parameter.numel() > 0


def find_blocks(model: nn.Module, listed: Callable[[Any], Iterable[nn.Module]] | None) -> list[nn.Module]:
    """The blocks, each after the blocks inside it."""
    paths = {module: path for path, module in model.named_modules()}
    if listed is None:
        blocks = list(_default_blocks(model))
    else:
        blocks = list(listed(model))
        for block in blocks:
            if not isinstance(block, nn.Module) or block not in paths:
                raise RecipeError(f"blocks= must list modules of the model, but lists a {type(block).__name__}")
            if not _has_forward(block):
                raise RecipeError(
                    f"blocks= lists {paths[block]}, a {type(block).__name__} that has no forward pass; "
                    "list its children instead"
                )
    blocks = [block for block in dict.fromkeys(blocks) if block is not model and list(block.parameters())]
    return sorted(blocks, key=lambda block: -paths[block].count("."))


def vocabulary_layers(model: Any, blueprint: Blueprint) -> tuple[nn.Module | None, nn.Module | None]:
    """A transformers model's embedding and head, if they may be units beside the blocks.

    That takes a loss which says that it `calls_model_once`. Another may call the head a varying number of times.
    """
    wanted = blueprint.blocks is None and blueprint.called_once
    if not (wanted and hasattr(model, "get_output_embeddings")):
        return None, None
    return model.get_input_embeddings(), model.get_output_embeddings()


def self_contained(model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
    """The blocks that share no parameter with the rest of the model. The others stay with their parent."""
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    places = Counter(module for _, module in model.named_modules(remove_duplicate=False))

    def shares_nothing(block: nn.Module) -> bool:
        inside = Counter(id(p) for _, p in block.named_parameters(remove_duplicate=False))
        return all(uses[parameter] == count * places[block] for parameter, count in inside.items())

    return [block for block in blocks if shares_nothing(block)]


def _default_blocks(model: nn.Module) -> Iterator[nn.Module]:
    """The blocks that the model declares, or else the members of its outermost ModuleLists."""
    # transformers declares its blocks in this attribute, which accelerate and others read too.
    classes = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}

    def declared(module: nn.Module) -> bool:
        return any(kind.__name__ in classes for kind in type(module).__mro__)

    if any(map(declared, model.modules())):
        return _outermost(model, declared)
    lists = _outermost(model, lambda module: isinstance(module, nn.ModuleList))
    return (block for modules in lists for block in _outermost(modules, _has_forward))


def _outermost(module: nn.Module, wanted: Callable[[nn.Module], bool]) -> Iterator[nn.Module]:
    if wanted(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child, wanted)


def _has_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is not nn.Module.forward
