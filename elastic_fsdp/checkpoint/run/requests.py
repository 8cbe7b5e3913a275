"""What a tool may ask of a running job, through the run's log."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, TypeAdapter, ValidationError

from elastic_fsdp.checkpoint.run.records import Driver

if TYPE_CHECKING:
    from elastic_fsdp.config import Config

PROFILES = "profiles/"


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="ignore")


class SaveRequest(_Frozen):
    kind: Literal["save"] = "save"


class ScaleRequest(_Frozen):
    kind: Literal["scale"] = "scale"
    workers: tuple[PositiveInt, PositiveInt]  # The fewest and the most.


class ProfileRequest(_Frozen):
    kind: Literal["profile"] = "profile"
    steps: PositiveInt
    rank: NonNegativeInt


Request = SaveRequest | ScaleRequest | ProfileRequest
_REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="kind")])


class Terms(_Frozen):
    """The requests that a job takes, and what bounds its size. Its claim holds them."""

    kinds: tuple[str, ...]
    worker_multiple: PositiveInt
    shard_size: PositiveInt | None
    exact: bool | None
    room: NonNegativeInt | None  # The most workers that the job can ever have, where that is known.

    @classmethod
    def of(cls, config: "Config", room: int | None) -> Self:
        return cls(
            kinds=("save", "scale", "profile"),
            worker_multiple=1 if config.in_process else config.worker_multiple,
            shard_size=None if config.in_process else config.shard_size,
            exact=config.exact,
            room=room,
        )

    @classmethod
    def claimed_by(cls, driver: Driver) -> Self | None:
        """None for a driver that takes no requests."""
        try:
            return cls.model_validate(driver.settings.get("requests"))
        except ValidationError:
            return None

    def as_settings(self) -> dict[str, Any]:
        # Among the claim's settings, which an earlier release keeps when it rewrites the summary.
        return {"requests": self.model_dump(mode="json")}


def parse_request(stored: object) -> Request | None:
    """None for anything that this release does not know."""
    try:
        return _REQUEST.validate_python(stored)
    except ValidationError:
        return None


def profile_name(step: int, rank: int) -> str:
    """The name, in the run, of a trace that begins with `step`."""
    return f"{PROFILES}step-{step:08d}-rank-{rank}.json.gz"


def is_profile_of(rank: int, name: str) -> bool:
    return re.fullmatch(rf"{PROFILES}step-[0-9]{{8,}}-rank-{rank}\.json\.gz", name) is not None
