"""Takes a stored position to the job that resumes it, whose data, weights or batch sizes may be others."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from elastic_fsdp.config import Config
from elastic_fsdp.data import fingerprint, inventory
from elastic_fsdp.data.fingerprint import Print
from elastic_fsdp.data.groups import Groups
from elastic_fsdp.data.mixture import ALONE, Mixture
from elastic_fsdp.data.order.course import Course
from elastic_fsdp.data.order.cursor import Cursor
from elastic_fsdp.data.order.deal import Lanes
from elastic_fsdp.data.order.line import Ranges, Span, Style
from elastic_fsdp.data.order.position import Position
from elastic_fsdp.data.terms import FIRST_EDITION, Terms

_WINDOWS_TRIED = 256


def carry_over(position: Position, data: Any, config: Config, saved: Print | None, terms: Terms) -> Position:
    """`saved` is the fingerprint that was stored with `position`. A snapshot has none, and is of this job's data."""
    state = position.order or {}
    before = fingerprint.known_sources(saved) if saved else {}
    cursor = Cursor(data, config, state.get("edition", terms.edition) if state else FIRST_EDITION)
    cursor.offset = offset = position.offset
    old_lanes = Lanes(*state["lanes"]) if "lanes" in state else None
    same_lanes = (
        old_lanes and old_lanes[:2] == cursor.lanes[:2] and (ALONE in state["owed"]) != isinstance(data, Mixture)
    )
    cursor.lanes = lanes = old_lanes if old_lanes and same_lanes else cursor.lanes._replace(origin=offset)
    old = {name: Course.from_state(course, None) for name, course in state.get("courses", {}).items()}
    old_names = fingerprint.match_sources(saved, terms.fingerprint) if saved and terms.fingerprint else {}

    for name, new in list(cursor.courses.items()):
        if name not in old_names and name in old_names.values():  # Its name's course goes on under another.
            continue
        old_name = old_names.get(name, name)
        was = before.get(old_name)
        if position.order is None and old_name == ALONE:
            old[ALONE] = _first_edition(offset, was, new, lanes)
        if course := old.pop(old_name, None):
            cursor.courses[name] = _go_on(course, was, new, offset, lanes)
    cursor.courses |= {name: course for name, course in old.items() if name not in cursor.courses}
    for course in cursor.courses.values():
        if not same_lanes and course.style.kind == "lanes" and course.left:
            course.deal((), offset, lanes)
    order = cursor.to_state()
    if order["owed"].keys() == state.get("owed", {}).keys():
        order["owed"] = state["owed"]
    return replace(position, order=order)


def old_samples(was: Print | None, old_length: int, length: int, groups: Groups | None) -> Ranges | None:
    """The indices that the samples of data that has grown have now. None if it has changed in another way."""
    if length <= old_length:
        return None
    ranges: Ranges | None = ((0, old_length),)
    if was and was.get("files") and groups and groups.files:
        ranges = inventory.Comparison(was["files"], groups.files).old_samples()
    if ranges and was and was["groups"] and _old_style(was, groups, ranges) is None:
        return None
    return ranges


def _old_style(was: Print, groups: Groups | None, ranges: Ranges) -> Style | None:
    """The style whose groups `was` records, if the old samples are still cut into those."""
    if not groups or isinstance(groups.sizes, int):
        return None
    sizes = tuple(Span(ranges).cut(groups.edges))
    windows = range(groups.window or 0, len(sizes))[:_WINDOWS_TRIED]  # More data never gives a larger one.
    styles = [Style("lanes"), *(Style("windows", window) for window in windows)]
    return next((style for style in styles if fingerprint.groups_digest(style, sizes) == was["groups"]), None)


def _first_edition(offset: int, was: Print | None, new: Course, lanes: Lanes) -> Course:
    """The course of a run that stored only its offset."""
    length, style = new.length, new.style
    if was and (ranges := old_samples(was, was["length"], new.length, new.groups)):
        length = was["length"]
        if style.kind != "in order":
            style = (_old_style(was, new.groups, ranges) if was["groups"] else None) or Style("samples")
    course = Course(ALONE, length, style)
    course.count_all(0, offset, lanes)
    return course


def _go_on(course: Course, was: Print | None, new: Course, offset: int, lanes: Lanes) -> Course:
    """`new` is the course that the source would begin with today."""
    course.groups = new.groups
    if course.samples and all(_fits(style, new) for style in (course.style, *(deal.style for deal in course.deals))):
        if course.length == new.length:
            return course
        if ranges := old_samples(was, course.length, new.length, new.groups):
            old = Span(ranges)
            course.deals = [deal._replace(fresh=tuple(_moved(deal.fresh, old))) for deal in course.deals]
            course.length, course.style = new.length, new.style
            gaps = ((low[1], high[0]) for low, high in pairwise([(0, 0), *ranges, (new.length, new.length)]))
            course.deal(tuple((start, stop) for start, stop in gaps if start < stop), offset, lanes)
            return course
    new.salt = course.salt
    new.count_all(offset - course.samples, offset, lanes)
    return new


def _fits(style: Style, new: Course) -> bool:
    if "in order" in (style.kind, new.style.kind):
        return style.kind == new.style.kind
    own_groups = bool(new.groups and isinstance(new.groups.sizes, tuple))
    # Blocks need nothing of a dataset, so they outlast a wrapper, which the fingerprint does not show.
    return style.kind == "samples" or own_groups != bool(style.block)


def _moved(ranges: Ranges, old: Span) -> Iterator[tuple[int, int]]:
    for start, stop in ranges:
        while start < stop:
            part = old.rest(start)[: stop - start]
            yield part.start, part.stop
            start += len(part)
