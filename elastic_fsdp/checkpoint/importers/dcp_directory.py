"""Directories from stock `torch.distributed.checkpoint`: a pickled index, and a `torch.save` zip for each chunk."""

import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from elastic_fsdp.checkpoint.format.boxes import Box, Shape
from elastic_fsdp.checkpoint.format.spec import METADATA
from elastic_fsdp.checkpoint.importers import safe_pickle
from elastic_fsdp.checkpoint.importers.lazy_tensors import Items, LazyTensor, OpenChunk, Region, View
from elastic_fsdp.checkpoint.importers.safe_pickle import StandIn, attributes
from elastic_fsdp.checkpoint.importers.torch_file import load_tree, materialize
from elastic_fsdp.errors import CheckpointDamaged, CheckpointError
from elastic_fsdp.storage import Storage

_Regions = dict[tuple[str, Shape], Region]  # By a chunk's name and offsets.


def dcp_items(store: Storage, files: Mapping[str, int], *, trust: bool) -> Items:
    """The directory's items. `files` has the size of each file in it, and no other is ever read."""
    if files[METADATA] > safe_pickle.MAX_BYTES:
        raise CheckpointError(f"{METADATA} is larger than {safe_pickle.MAX_BYTES >> 30} GiB")
    data = Region(store, METADATA, 0, files[METADATA]).read()
    try:
        metadata = attributes(pickle.loads(data) if trust else safe_pickle.load(data, METADATA))
        regions = {}
        for index, place in metadata["storage_data"].items():
            offsets = attributes(index).get("offset")
            regions[attributes(index)["fqn"], tuple(offsets or ())] = _region(store, files, attributes(place))
        paths = metadata.get("planner_data") or {}
        return {
            tuple(paths.get(name, (name,))): _item(name, attributes(entry), regions, trust)
            for name, entry in metadata["state_dict_metadata"].items()
        }
    except (KeyError, TypeError, ValueError, AttributeError, ImportError, EOFError, pickle.PickleError) as error:
        raise CheckpointDamaged(f"{METADATA} is damaged, or not from DCP: {type(error).__name__}: {error}") from error


def _region(store: Storage, files: Mapping[str, int], place: dict[str, Any]) -> Region:
    if transforms := place.get("transform_descriptors"):
        raise CheckpointError(
            f"its chunks went through {', '.join(transforms)}; "
            "convert it with torch.distributed.checkpoint.format_utils.dcp_to_torch_save"
        )
    name = place["relative_path"]
    if name not in files:
        raise CheckpointDamaged(f"{name!r}, which {METADATA} refers to, is not in the directory")
    return Region(store, name, 0, files[name]).part(place["offset"], place["length"])


def _item(name: str, entry: dict[str, Any], regions: _Regions, trust: bool) -> LazyTensor | Callable[[], Any]:
    if "chunks" not in entry:
        region = regions[name, ()]
        return lambda: materialize(load_tree(region, trust=trust), region.name)
    shape = tuple(entry["size"])
    properties = entry["properties"]
    if isinstance(properties, StandIn):
        dtype = properties.state["dtype" if isinstance(properties.state, dict) else 0]
    else:
        dtype = properties.dtype
    chunks: dict[Box, OpenChunk] = {}
    for fields in map(attributes, entry["chunks"]):
        offsets, sizes = tuple(fields["offsets"]), tuple(fields["sizes"])
        if not len(offsets) == len(sizes) == len(shape) or not isinstance(dtype, torch.dtype):
            raise ValueError(f"a chunk of {name} is malformed")
        if 0 not in sizes:
            chunks[offsets, sizes] = partial(_open_chunk, name, regions[name, offsets], sizes)
    return LazyTensor(shape, dtype, chunks)


def _open_chunk(name: str, region: Region, shape: Shape) -> View | torch.Tensor:
    # A chunk is a bare tensor, so it never needs trust.
    data = load_tree(region, trust=False)
    if not isinstance(data, View | torch.Tensor) or tuple(data.shape) != shape:
        raise CheckpointDamaged(f"a chunk of {name} in {region.name} is not what {METADATA} says")
    return data
