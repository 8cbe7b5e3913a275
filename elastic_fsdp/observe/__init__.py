"""What happened in a run: events, and the ways of showing and keeping them.

A driver emits `events`. Its listeners show them (`progress`, `tensorboard`) and store them (`event_writer`,
`media`), with a `summary` and outlines (`downsample`). The tools read those back (`event_reader`) for `status`,
`goodput` and `report/`.
"""

from elastic_fsdp.observe.events import Event

__all__ = ["Event"]
