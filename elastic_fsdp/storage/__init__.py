"""Objects in a directory, a bucket or any other fsspec location, with retries and one set of errors."""

from elastic_fsdp.storage.backend import Readable, Store, Upload, Writable
from elastic_fsdp.storage.classify import ObjectTooLarge, translated
from elastic_fsdp.storage.credentials import portable_environment, redact
from elastic_fsdp.storage.fsspec_backend import open_filesystem
from elastic_fsdp.storage.storage import Storage

__all__ = [
    "ObjectTooLarge",
    "Readable",
    "Storage",
    "Store",
    "Upload",
    "Writable",
    "open_filesystem",
    "portable_environment",
    "redact",
    "translated",
]
