"""Models on the Hugging Face Hub. Their files go through the Hub's own cache, once for each node."""

import contextvars
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Self, TypeVar

from elastic_fsdp.checkpoint.importers.torch_file import TORCH_SUFFIXES
from elastic_fsdp.distributed.collectives import all_gather_object, raise_on_all_ranks
from elastic_fsdp.distributed.mesh import global_rank
from elastic_fsdp.errors import CheckpointError
from elastic_fsdp.storage.hub import HubName, keeping_commits, kept_commits

T = TypeVar("T")

_FILE_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors", ".json", ".tar")
_POLL_SECONDS = 5.0


class HubModel(HubName):
    """All its files come from one commit."""

    @classmethod
    def parse(cls, text: str) -> Self | None:
        """The model that `owner/name` or `owner/name@revision` stands for, unless the text looks like a path."""
        return None if text.endswith(_FILE_SUFFIXES) else super().parse(text)

    def first_of(self, files: Sequence[str]) -> str | None:
        """The first of `files` that the model has. It downloads none of them."""
        try:
            return next((file for file in files if self._cached(file) or self._is_there(file)), None)
        except CheckpointError:
            if cached := next(filter(self._cached, files), None):
                return cached
            raise

    def download(self, file: str) -> str | None:
        """The local path of one of the model's files; None if it has no such file, or that cannot be known."""
        commit = self.commit
        with self.asking(file) as hub:
            try:
                return hub.hf_hub_download(self.name, file, revision=commit)
            except hub.errors.LocalEntryNotFoundError:
                pass
        return None

    def _cached(self, file: str) -> bool:
        commit = self.commit
        with self.asking(file) as hub:
            return isinstance(hub.try_to_load_from_cache(self.name, file, revision=commit), str)

    def _is_there(self, file: str) -> bool:
        with self.asking(file) as hub:
            if not hub.is_offline_mode():
                hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file, revision=self.commit))
                return True
        return False


def download_together(uri: str, open_source: Callable[[], T]) -> T:
    """Call `open_source` on all ranks, with a `uri` on the Hub at the first rank's commit. It is collective."""
    hub, kept = HubModel.parse(uri), kept_commits()
    with raise_on_all_ranks():
        own = {hub.key: hub.commit} if hub and global_rank() == 0 else {}
    first = all_gather_object(own)[0]
    kept.update({key: commit for key, commit in first.items() if not key.endswith(commit)})
    with keeping_commits(kept):
        if first:
            open_source = _wait_for_downloads(_in_background(open_source)).result
        with raise_on_all_ranks():
            return open_source()


def _wait_for_downloads(own: Future[T]) -> Future[T]:
    """One node may take hours longer than another. So the ranks meet every few seconds, and no collective times out."""
    while not all(all_gather_object(bool(wait([own], _POLL_SECONDS).done))):
        pass
    return own


def _in_background(function: Callable[[], T]) -> Future[T]:
    """On a thread that, unlike an executor's, does not hold up the end of the process."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="download", daemon=True).start()
    return future
