"""Jobs that train in the test's own process."""

from contextlib import suppress

from elastic_fsdp import Config, ElasticTrainer
from elastic_fsdp.errors import Stopped
from tests.support import workload


class Killed(BaseException):
    """Ends a job as a kill would: with nothing more saved."""


def fit(run, recipe=None, on_event=lambda event, trainer: None, **settings):
    """Run a job until it ends, is stopped or is killed. Returns its events."""
    events = []

    def note(event):
        events.append(event)
        on_event(event, trainer)

    config = Config(run=run, **({"in_process": True, "device": "cpu"} | workload.SETTINGS | settings))
    trainer = ElasticTrainer(recipe or workload.recipe(), config, on_event=note)
    with suppress(Stopped, Killed):
        trainer.fit()
    return events


def of_kind(events, kind, field="step"):
    return [event.data[field] for event in events if event.kind == kind]


def kill_at(kind, **data):
    def on_event(event, trainer):
        if event.kind == kind and data.items() <= event.data.items():
            raise Killed

    return on_event
