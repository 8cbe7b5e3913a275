"""Models on the Hugging Face Hub. Their files go through the Hub's own cache, once for each node."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

from elastic_fsdp.checkpoint.importers.torch_file import TORCH_SUFFIXES
from elastic_fsdp.errors import CheckpointError

_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@([\w./-]+))?", re.ASCII)
_FILE_SUFFIXES = (*TORCH_SUFFIXES, ".safetensors", ".json", ".tar")


@dataclass(frozen=True)
class HubModel:
    name: str
    revision: str | None

    @classmethod
    def parse(cls, text: str) -> "HubModel | None":
        """The model that `owner/name` or `owner/name@revision` stands for, unless the text looks like a path."""
        match = _NAME.fullmatch(text)
        if not match or os.path.lexists(text) or text.endswith(_FILE_SUFFIXES):
            return None
        return cls(match[1], match[2])

    def first_of(self, files: Iterable[str]) -> str | None:
        """The first of `files` that the model has. It downloads nothing."""
        return next((file for file in files if self._cached(file) or self._fetch(file, download=False)), None)

    def download(self, file: str) -> str | None:
        """The local path of one of the model's files; None if it has no such file."""
        return self._fetch(file, download=True)

    def _cached(self, file: str) -> bool:
        try:
            from huggingface_hub import try_to_load_from_cache

            return isinstance(try_to_load_from_cache(self.name, file, revision=self.revision), str)
        except (ImportError, ValueError):
            return False

    def _fetch(self, file: str, *, download: bool) -> str | None:
        try:
            import huggingface_hub as hub
        except ImportError:
            raise CheckpointError(
                "there is no such file or directory, and a Hub name needs `pip install 'elastic-fsdp[hf]'`"
            ) from None
        try:
            if download:
                return hub.hf_hub_download(self.name, file, revision=self.revision)
            if not hub.is_offline_mode():
                hub.get_hf_file_metadata(hub.hf_hub_url(self.name, file, revision=self.revision))
                return file
        except hub.errors.EntryNotFoundError:
            pass
        except Exception as error:  # The Hub's client raises its HTTP library's errors as well as its own.
            raise CheckpointError(
                f"there is no such file or directory, and the Hugging Face Hub did not give {file} "
                f"({type(error).__name__}); check the name and the network, or set HF_TOKEN if the model is gated"
            ) from None
        return None
