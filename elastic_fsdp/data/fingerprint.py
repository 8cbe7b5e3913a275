"""A small description of a run's data, which tells a resume and each worker whether it is still the same."""

import logging
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from elastic_fsdp.config import Config
from elastic_fsdp.data import inventory
from elastic_fsdp.data.epochs import Epochs, epochs_by_source
from elastic_fsdp.data.groups import groups_of
from elastic_fsdp.data.mixture import ALONE, WHOLE, Mixture, sources_of
from elastic_fsdp.data.order.line import Span, Style
from elastic_fsdp.data.stream import checks as stream_checks
from elastic_fsdp.data.stream.isolation import alone
from elastic_fsdp.data.stream.stream import Stream
from elastic_fsdp.data.summaries import MAX_FIELDS, Summary, alike, short_hash, summarize
from elastic_fsdp.data.terms import FIRST_EDITION, LATEST_EDITION, Terms
from elastic_fsdp.distributed.seeding import seeded
from elastic_fsdp.errors import DataError
from elastic_fsdp.text import listing

VERSION = 1
_PROBES = 12  # Evenly spaced samples that a fingerprint describes.
_FETCHES = 3  # Of each one, to find the fields that are random.
_log = logging.getLogger("elastic_fsdp")

Print = Mapping[str, Any]  # JSON.


def describe(data: Any, config: Config, edition: int) -> dict[str, Any]:
    """The fingerprint of a run's training data, of any kind."""
    if isinstance(data, Stream):
        return stream_checks.describe(data, config.micro_batches, config.seed) | {"edition": edition}
    prints = {}
    for name, epochs in epochs_by_source(data, config.seed).items():
        dataset = sources_of(data)[name]
        groups = groups_of(dataset)
        try:
            prints[name] = _as_built(dataset, epochs, edition, _FETCHES) | {
                "files": groups and inventory.pack(groups.files)
            }
        finally:
            epochs.reset()
    if not isinstance(data, Mixture):
        return prints[ALONE] | {"edition": edition}
    return {"sources": prints, "stages": _weights(data), "edition": edition}


def edition_of(described: Print) -> int:
    return described.get("edition", FIRST_EDITION)


def terms_after(saved: Print | None) -> Terms:
    """What a job begins with, given the fingerprint of the checkpoint that it resumes."""
    return Terms(edition_of(saved), kept=dict(saved.get("kept", {}))) if saved else Terms()


def by_source(described: Print) -> Mapping[str, Print]:
    return {} if "stream" in described else described.get("sources", {ALONE: described})


def known_sources(described: Print) -> Mapping[str, Print]:
    """Also those that the run has dropped."""
    return {**described.get("dropped", {}), **by_source(described)}


def match_sources(saved: Print, current: Print) -> dict[str, str]:
    """For each source that goes on from one that the run has had, the name of that one."""
    known, now = known_sources(saved), by_source(current)
    matches = {name: name for name in now if name in by_source(saved)}
    free = [name for name in known if name not in matches]

    def same(old: str, name: str) -> bool:
        return not _source_differences(known[old], now[name])

    for rule in (lambda old, name: old == name and same(old, name), same, operator.eq):
        for name in now:
            if name not in matches and (old := next((old for old in free if rule(old, name)), None)) is not None:
                matches[name] = old
                free.remove(old)
    return matches


def with_dropped(current: Print, saved: Print | None) -> Print:
    """What a job stores. A source that is gone stays on record, since it may come back with other files."""
    if not saved or "stream" in current:
        return current
    in_use = {*match_sources(saved, current).values(), *by_source(current)}
    dropped = {name: each for name, each in known_sources(saved).items() if name not in in_use}
    return {**current, "dropped": dropped} if dropped else current


def differences(saved: Print, current: Print) -> list[str]:
    """Return a line for each way in which two fingerprints differ."""
    if "stream" in saved or "stream" in current:
        return stream_checks.differences(saved, current)
    before, now = by_source(saved), by_source(current)
    found = [f"{_source(name)} is gone" for name in before if name not in now]
    found += [f"{_source(name)} is new" for name in now if name not in before]
    for name in (name for name in now if name in before):
        found += [f"in {name!r}, {line}" if name else line for line in _source_differences(before[name], now[name])]
    old, new = (_stages(each.get("stages", ())) for each in (saved, current))
    if old and new and old != new:
        found.append(f"the mixture's weights were {old}, and are {new}")
    return found


def verify(data: Any, epochs: Mapping[str, Epochs], config: Config, expected: Print) -> None:
    """Refuse data that a worker has built, unless it is what the driver saw. It may take a source to epoch 0."""
    if isinstance(data, Stream) or "stream" in expected:
        found = differences(expected, describe(data, config, edition_of(expected)))
    else:
        known = by_source(expected)
        with alone():  # With no process group, as on the driver.
            prints = {n: _reprint(each, epochs[n], known.get(n), expected) for n, each in sources_of(data).items()}
        found = differences(expected, {"sources": prints, "stages": _weights(data)})
    if found:
        raise DataError(
            f"a worker has found other data than the job began with: {listing(found, 3, '; ')}. The data must give "
            "the same samples on every node for as long as the job runs. If the data was changed on purpose, submit "
            "the job again with --allow-changes data"
        )


def fingerprint(dataset: Any, edition: int = LATEST_EDITION, fetches: int = _FETCHES) -> dict[str, Any]:
    """Of one dataset with an index. It does not depend on where the samples are kept."""
    groups = groups_of(dataset)
    style = Style.choose(groups, shuffle=True, edition=edition)
    sizes = groups.sizes if groups and isinstance(groups.sizes, tuple) and style.kind != "samples" else None
    # Each further group would cost a large read, and content_digest covers other parts.
    probed_length = next(filter(None, sizes)) if sizes else len(dataset)
    indices = sorted({(probed_length - 1) * probe // (_PROBES - 1) for probe in range(_PROBES)})
    fetched = [[_fields(dataset, index, index) for index in indices] for _ in range(fetches)]
    names = list(dict.fromkeys(name for sample in fetched[0] for name in sample))[:MAX_FIELDS]
    samples = {}
    unrepeatable = []
    for name in names:
        first, *others = ([sample.get(name) for sample in fetch] for fetch in fetched)
        if all(all(map(alike, first, other)) for other in others):
            samples[name] = first
        else:
            unrepeatable.append(name)
    if unrepeatable:
        _log.warning(
            "%s differs between fetches of the same sample with the same seed, so the run cannot be repeated "
            "to the bit. Draw random numbers from the global generators of torch, NumPy or random",
            ", ".join(unrepeatable),
        )
    digest = getattr(type(dataset), "content_digest", None)
    return {
        "version": VERSION,
        "length": len(dataset),
        "content": digest(dataset) if digest else None,
        "groups": groups_digest(style, sizes) if sizes else None,
        "indices": indices,
        "samples": samples,
    }


def groups_digest(style: Style, sizes: tuple[int, ...]) -> str:
    return short_hash(repr((style.mixed, sizes) if style.kind == "windows" else tuple(filter(None, sizes))).encode())


def still_holds(saved: Print, dataset: Any, old: Span) -> bool:
    """Whether the samples that `saved` describes are where `old` puts them."""
    fetched = [_fields(dataset, old.rest(index).start, index) for index in saved["indices"]]
    now = {name: [sample.get(name) for sample in fetched] for name in saved["samples"]}
    return not _sample_differences(saved, {"indices": saved["indices"], "samples": now})


def _as_built(dataset: Any, epochs: Epochs, edition: int, fetches: int) -> dict[str, Any]:
    """Of the dataset as it was built, which is what runs have stored, unless it has no samples before `set_epoch`."""
    try:
        found = fingerprint(dataset, edition, fetches)
    except Exception:
        if not epochs.matter:
            raise
        epochs.advance_to(0)
        found = fingerprint(dataset, edition, fetches)
    return found | {"set_epoch": epochs.matter}


def _reprint(dataset: Any, epochs: Epochs, known: Print | None, described: Print) -> Print:
    """A source's fingerprint on a worker, with as little reading as will do."""
    groups = groups_of(dataset)
    if known and groups and groups.files:  # The job has fixed their versions, which each read checks.
        return {**known, "length": len(dataset)}
    found = _as_built(dataset, epochs, edition_of(described), 1)
    # One fetch cannot tell a change from a field that is random only now and then.
    if not known or not _source_differences(known, found):
        return found
    found = _as_built(dataset, epochs, edition_of(described), _FETCHES)
    before, now = known["samples"], found["samples"]
    shared = [name for name in now if name in before]
    # Beside fields that tell the samples apart, one that is alike in all may describe the process, as its id does.
    constant = [n for n in shared if all(alike(each[0], other) for each in (before[n], now[n]) for other in each)]
    for name in constant if len(constant) < len(shared) else ():
        if not alike(before[name][0], now.pop(name)[0]):
            _log.warning(
                "%s is the same in all samples compared, but has another value on a worker than on the driver", name
            )
    return found


def _source_differences(saved: Print, current: Print) -> list[str]:
    if saved["length"] != current["length"]:
        return [f"the data had {saved['length']:,} samples, and now has {current['length']:,}"]
    if saved["version"] != current["version"]:
        return []
    found = []
    if saved["groups"] != current["groups"]:
        found.append("the data is cut into other row groups, which changes the order of the shuffle")
    if saved.get("set_epoch") not in (None, current.get("set_epoch")):
        found.append(f"the dataset {'no longer' if saved['set_epoch'] else 'now'} has set_epoch")
    if saved["content"] and current["content"] and saved["content"] != current["content"]:
        found.append("the data has as many samples as before, but other content")
    elif saved["indices"] == current["indices"]:
        found += _sample_differences(saved, current)
    return sorted(found)


def _sample_differences(saved: Print, current: Print) -> list[str]:
    found = []
    for name in saved["samples"].keys() & current["samples"].keys():
        pairs = zip(saved["indices"], saved["samples"][name], current["samples"][name], strict=True)
        if changed := [index for index, before, now in pairs if not alike(before, now)]:
            found.append(
                f"{name} has changed in {len(changed)} of the {len(saved['indices'])} samples compared, "
                f"first at index {changed[0]}"
            )
    return found


def _source(name: str) -> str:
    return f"the source {name!r}" if name else "the dataset that stood alone"


def _weights(data: Any) -> list[Any]:
    return [
        [start, {name: share / WHOLE for name, share in zip(data.sources, shares, strict=True) if share}]
        for start, shares in (data.stages if isinstance(data, Mixture) else ())
    ]


def _stages(stages: Sequence[Any]) -> str:
    """As text, with digits enough to tell weights apart, and too few to show how they were rounded."""
    texts = [(start, " ".join(f"{name}={share:.12g}" for name, share in shares.items())) for start, shares in stages]
    return ", then ".join(f"{text} from sample {start:,}" if start else text for start, text in texts)


def _fields(dataset: Any, index: int, seed: int) -> dict[str, Summary]:
    # Under a fixed seed, augmentation is repeatable, so augmented data can be compared like any other.
    with seeded(0, 0, seed, "fingerprint"):
        sample = dataset[index]
    return summarize(sample)
