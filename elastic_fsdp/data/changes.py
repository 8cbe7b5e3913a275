"""Describes a job's data, and tells the user what a resume does about data that has changed."""

from collections.abc import Iterator, Mapping
from typing import Any

from elastic_fsdp.config import Config
from elastic_fsdp.data import inventory
from elastic_fsdp.data.fingerprint import (
    Print,
    by_source,
    describe,
    differences,
    known_sources,
    match_sources,
    still_holds,
)
from elastic_fsdp.data.groups import groups_of
from elastic_fsdp.data.loader import refuse_other_lanes
from elastic_fsdp.data.mixture import sources_of
from elastic_fsdp.data.order.carry_over import old_samples
from elastic_fsdp.data.order.line import Ranges, Span
from elastic_fsdp.data.stream.checks import vet
from elastic_fsdp.data.stream.stream import Stream
from elastic_fsdp.data.terms import Terms
from elastic_fsdp.text import count, listing

_UNSAFE = "goes on from the same place in other data, so this epoch may repeat or skip samples"


def settle(data: Any, config: Config, terms: Terms) -> Print:
    """Try the training data, and make its fingerprint part of the `terms`."""
    if isinstance(data, Stream):
        vet(data, config.micro_batches, config.seed)
    terms.fingerprint = describe(data, config, terms.edition) | {"kept": terms.kept}
    return terms.fingerprint


def changes(saved: Print, current: Print, data: Any, config: Config) -> list[str]:
    """What a resume needs leave for. What none can make up for is refused."""
    if isinstance(data, Stream):
        refuse_other_lanes(saved.get("lanes"), config)
    return [*differences(saved, current), *changed_files(saved, current, data)]


def changed_files(saved: Print, current: Print, data: Any) -> Iterator[str]:
    """Lines that name the files behind the `differences` of two fingerprints."""
    for name, was, now, dataset in _sources(saved, current, data):
        if differences(was, now) and (files := _files(was, dataset)):
            where = f"in {name!r}, " if name else ""
            for what, names in (("added", files.added), ("shorter", files.shorter), ("written again", files.rewritten)):
                if names:
                    yield f"{where}{what}: {listing(names, 3)}"
            if files.lost:
                yield f"{where}gone: {count(files.lost, 'file')}"


def consequences(saved: Print, current: Print, data: Any) -> Iterator[str]:
    """Notices for a resume that goes ahead."""
    if "stream" in saved and "stream" not in current:
        yield "the data starts from its beginning"
    for name, was, now, dataset in _sources(saved, current, data):
        subject = f"the source {name!r}" if name else "the run"
        files = _files(was, dataset)
        if not differences(was, now):
            groups = groups_of(dataset)
            if files and files.rewritten and groups and (isinstance(groups.sizes, int) or not groups.all_fits):
                yield (
                    f"written again since the checkpoint: {listing(files.rewritten, 3)}. The samples that were "
                    "compared are the same, but they are only a few"
                )
        elif (ranges := old_samples(was, was["length"], now["length"], groups_of(dataset))) is None:
            yield f"{subject} {_UNSAFE}"
        elif _still_there(was, dataset, ranges):
            assumed = "" if files else f", taking the first {was['length']:,} for the old ones"
            new = now["length"] - was["length"]
            yield f"{subject} adds {new:,} samples to the rest of its epoch{assumed}; none is repeated or skipped"
        else:
            where = "those of the old files" if files else f"the first {was['length']:,}"
            yield f"{subject} {_UNSAFE}: the old samples are no longer {where}"
    if current.get("set_epoch") and any("set_epoch" not in each for each in by_source(saved).values()):
        yield (
            "the release that saved this run never called the dataset's set_epoch. This one does, so samples that "
            "depend on the epoch differ from now on"
        )


def _sources(saved: Print, current: Print, data: Any) -> Iterator[tuple[str, Print, Print, Any]]:
    for name, old_name in match_sources(saved, current).items():
        yield name, known_sources(saved)[old_name], by_source(current)[name], sources_of(data)[name]


def _files(was: Mapping[str, Any], dataset: Any) -> inventory.Comparison | None:
    groups = groups_of(dataset)
    return inventory.Comparison(was["files"], groups.files) if was.get("files") and groups and groups.files else None


def _still_there(was: Print, dataset: Any, ranges: Ranges) -> bool:
    try:
        return still_holds(was, dataset, Span(ranges))
    except Exception:
        if was.get("set_epoch"):  # It may have no samples before its first epoch.
            return True
        raise
