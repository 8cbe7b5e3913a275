"""The data of the language-model recipes: their flags, as a training set and evaluation sets."""

import datetime
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

from torch.utils.data import Subset

from elastic_fsdp.data import Mixture, TokenDataset, terms
from elastic_fsdp.data.chat.dataset import ChatDataset, ExampleEncoder, announce
from elastic_fsdp.data.chat.source import find_source
from elastic_fsdp.data.files.discover import TEXT, DataFile, describe, find_files
from elastic_fsdp.data.files.line_file import format_by_content, read_lines
from elastic_fsdp.data.token_files.description import NAME, Description, TokenizerIdentity
from elastic_fsdp.data.token_files.find import descriptions, list_or_pair
from elastic_fsdp.data.token_files.formats import UnknownDtype
from elastic_fsdp.data.tokens import Encoder, Head, Packed, open_tokens
from elastic_fsdp.errors import ConfigError, DataError
from elastic_fsdp.text import listing

_CONTROL = re.compile("[\0-\10]")
_NOTES = 0.1  # Text beside pairs that is less than this part of their size is about them, and not their source.
_log = logging.getLogger("elastic_fsdp")


@dataclass(kw_only=True)
class Corpus:
    """The fields are the recipes' arguments of the same names."""

    data: str | dict[str, str] | None
    weights: dict[str, float] | None
    stages: dict[int, dict[str, float]] | None
    eval_data: str | dict[str, str] | None
    column: str | None
    pack: bool
    token_dtype: str | None
    holdout: int

    def __post_init__(self) -> None:
        if not isinstance(self.data, dict):
            if self.weights or self.stages:
                raise ConfigError("--weights and --stages need named sources, as in --data web=PATH code=PATH")
        elif not self.weights and 0 not in (self.stages or {}):
            if len(self.data) > 1:
                example = " ".join(f"{name}=1" for name in self.data)
                raise ConfigError(f"--data has several sources; give their shares, as in --weights {example}")
            self.weights = dict.fromkeys(self.data, 1.0)
        elif self.weights and 0 in (self.stages or {}):
            raise ConfigError("--weights and --stages both give the shares from sample 0 on; leave one out")
        if self.token_dtype and not self.token_paths:
            raise ConfigError("--token-dtype has no effect without .bin files as data; leave it out")

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys([*_paths(self.data), *_paths(self.eval_data)]))

    @cached_property
    def token_paths(self) -> dict[str, list[Description]]:
        """The paths that lead to token files, each with the descriptions in its folders."""
        found = {path: _token_files(path, declared=bool(self.token_dtype)) for path in self.paths}
        return {path: list(descriptions(files).values()) for path, files in found.items() if files}

    @cached_property
    def tokenizer(self) -> TokenizerIdentity | None:
        """The one that made the token files, where they say so."""
        named = [(path, each.tokenizer) for path, described in self.token_paths.items() for each in described]
        found = {identity.digest: (path, identity) for path, identity in named}
        if len(found) > 1:
            origins = listing((f"{describe(path)} by {identity}" for path, identity in found.values()), 3, "; ")
            raise DataError(f"the data was tokenized in several ways: {origins}. Prepare all with one tokenizer")
        return next((identity for _, identity in found.values()), None)


def _paths(sources: str | dict[str, str] | None) -> list[str]:
    return list(sources.values()) if isinstance(sources, dict) else [] if sources is None else [sources]


def _is_chat(dataset: Any) -> bool:
    return isinstance(dataset, ChatDataset) or (isinstance(dataset, TokenDataset) and dataset.chat)


def _packs_documents(dataset: Any) -> bool:
    if _is_chat(dataset):
        return dataset.packed
    return isinstance(dataset, TokenDataset) or (isinstance(dataset, Packed) and dataset.documents)


def _token_files(path: str, *, declared: bool) -> list[DataFile]:
    """Those that `path` leads to, unless they lie beside text that is meant."""
    files = list_or_pair(path, [""])
    tokens = [file for file in files if file.extension in ("bin", "idx", "npy")]
    description = next(filter(_is_description, files), None)
    if description or declared or not tokens:
        return [*tokens, description] if description else tokens
    indexed = any(file.extension == "idx" for file in tokens)
    if text := [file.size for file in files if file.format]:
        ids = sum(file.size for file in tokens if file.extension == "bin")
        return tokens if indexed and sum(text) < _NOTES * ids else []
    return tokens if indexed or not _is_text(tokens[0]) else []


def _is_text(file: DataFile) -> bool:
    """Text, JSON Lines and Parquet may have any name, such as enwik8.bin."""
    with suppress(DataError):
        if file.extension == "bin" and format_by_content(file) == TEXT:
            return not any(_CONTROL.search(line.text) for line in islice(read_lines(file), 100))
        return file.extension == "bin"
    return False


def _is_description(file: DataFile) -> bool:
    with suppress(DataError):  # JSON Lines may have that name too.
        return file.name.rpartition("/")[2] == NAME and bool(descriptions([file]))
    return False


def _refuse_new_tokenizer(identity: TokenizerIdentity) -> None:
    """A model from scratch has no tokenizer but that of the files on which its run began."""
    digest, name = terms.kept("tokenizer", [identity.digest, str(identity)])
    if digest != identity.digest:
        raise DataError(
            f"this run has trained on ids of the tokenizer {name}, but the token files were made by {identity}; "
            "prepare them with the first, or start a new run from these weights with --init-from"
        )


class Splits:
    """The factories of a recipe's data. The files are opened once, on the driver, and reach the workers as indexes."""

    def __init__(
        self, corpus: Corpus, encoder: Encoder, seq_len: int, default: Any = None, *, chat_seq_len: int | None = None
    ) -> None:
        """`default` is the training set of a corpus without `data`. `chat_seq_len` is for sources of chat data."""
        self._corpus = corpus
        self._encoder = encoder
        self.seq_len = seq_len
        self._chat_seq_len = chat_seq_len or seq_len
        self._default = default
        self._edition = terms.edition()
        self._date = datetime.date.today().isoformat()  # For chat templates that print it.
        self._pack_chat = corpus.pack
        self._opened = {path: self._open(path) for path in corpus.paths}
        self._evaluates = self._split()[1] is not None

    @property
    def has_conversations(self) -> bool:
        """Whether any of the data went through a chat template."""
        return any(getattr(each, "template", None) for each in self._opened.values())

    def isolates(self, asked: bool, obstacle: Callable[[], str | None] = lambda: None) -> bool:
        """Whether there are packed documents, and they are kept apart.

        `obstacle` says why the model cannot do that. Conversations are then not packed.
        """
        packed = {path: each for path, each in self._opened.items() if _packs_documents(each)}
        chats = [path for path, each in packed.items() if _is_chat(each)]
        if not asked and chats:
            _log.warning(
                "with --no-isolate-documents, each packed conversation sees those before it in its sequence, so the "
                "loss is not that of the conversations alone"
            )
        if not asked or not packed:
            return False
        if (why := obstacle()) is None:
            return True
        if len(chats) < len(packed):
            _log.warning(f"{why}, so the documents in one sequence see each other. --no-isolate-documents accepts that")
        if chats:
            _log.warning(
                f"{why}, so conversations are not packed; leave --pack out, or pack them all the same with "
                "--no-isolate-documents"
            )
            self._pack_chat = False
            self._opened |= {path: self._open(path) for path in chats}
            self._evaluates = self._split()[1] is not None
        return False

    def data(self) -> Any:
        return self._for_a_job()[0]

    @property
    def eval_data(self) -> Callable[[], Any] | None:
        return self._eval_data if self._evaluates else None

    def _eval_data(self) -> Any:
        train, evaluation = self._for_a_job()
        if evaluation is None:  # Only without its blank lines is the text too short for a holdout.
            _log.warning("the data is too small for a holdout, so the evaluation is of the training data")
            return train
        return evaluation

    def _for_a_job(self) -> tuple[Any, Any]:
        splits = self._split()
        for path, dataset in self._opened.items():
            if _is_chat(dataset):
                shown = self._encoder if path in _paths(self._corpus.data) else None
                terms.once(("chat notices", path), partial(announce, dataset, shown))
        return splits

    def _follow_terms(self) -> None:
        """The recipe is made before its run is known, and so for a new one."""
        for path, dataset in self._opened.items():
            if isinstance(dataset, ChatDataset) and dataset.prints_date:
                self._date = terms.kept("chat date", self._date)
            if self._is_stale(dataset):
                self._opened[path] = terms.once(("reopened", path, self.seq_len), partial(self._open, path))
            elif isinstance(dataset, Packed) and self._edition != terms.edition():
                self._opened[path] = dataset.in_this_edition()
        self._edition = terms.edition()

    def _is_stale(self, dataset: Any) -> bool:
        other_edition = self._edition != terms.edition()
        if isinstance(dataset, ChatDataset):
            return bool(other_edition and dataset.text_column) or (dataset.prints_date and dataset.date != self._date)
        if not other_edition or isinstance(dataset, TokenDataset):
            return False
        return not dataset.documents or self._edition == terms.FIRST_EDITION  # Which may have read chat data as text.

    def _open_rows(self, path: str) -> Any:
        """As chat data where the columns say so. What also has text is read as text where only that works."""
        corpus, files = self._corpus, find_files(path)
        options: dict[str, Any] = {"seq_len": self.seq_len, "column": corpus.column, "pack": corpus.pack}
        as_text = partial(open_tokens, path, self._encoder, files=files, **options)
        if (source := find_source(files, corpus.column)) is None:
            return as_text()
        encode = ExampleEncoder(self._encoder, self._date)
        as_chat = partial(ChatDataset, describe(path), source, encode, seq_len=self._chat_seq_len, pack=self._pack_chat)
        if (column := source.text_column) is None:
            return as_chat()
        first_edition = terms.edition() == terms.FIRST_EDITION
        if reason := "the run began that way" if first_edition else source.objection(encode):
            text = as_text()
        else:
            try:
                return as_chat()
            except DataError as error:
                try:
                    reason, text = error, as_text()
                except DataError:
                    raise error from None
        _log.warning(f"{describe(path)}: training on all of column {column!r}, and not as on chat data: {reason}")
        return text

    def _open(self, path: str) -> Any:
        corpus = self._corpus
        if path not in corpus.token_paths:
            return self._open_rows(path)
        seq_len = self._chat_seq_len if any(each.chat for each in corpus.token_paths[path]) else self.seq_len
        try:
            # Its files may tell another type than that of the bare ones.
            dataset = TokenDataset(path, seq_len, pack=self._pack_chat)
        except UnknownDtype as error:
            if not corpus.token_dtype:
                raise DataError(f"{error}, with --token-dtype") from None
            dataset = TokenDataset(path, self.seq_len, corpus.token_dtype)
        dataset.limit_ids(self._encoder.size)
        if dataset.template and dataset.template != self._encoder.chat.digest:
            raise DataError(
                f"{describe(path)} was prepared with a chat template that is not this run's, which its export would "
                "carry; give the same --chat-template as to prepare, or prepare the data again"
            )
        return dataset

    def _split(self) -> tuple[Any, Any]:
        self._follow_terms()
        corpus = self._corpus
        if corpus.tokenizer:
            _refuse_new_tokenizer(corpus.tokenizer)
        if isinstance(corpus.data, dict):
            parts = {name: self._hold_out(name, self._opened[path]) for name, path in corpus.data.items()}
            stages = sorted((({0: corpus.weights} if corpus.weights else {}) | (corpus.stages or {})).items())
            train = Mixture({name: kept for name, (kept, _) in parts.items()}, stages)
            evaluation = {name: held for name, (_, held) in parts.items() if held is not None} or None
        else:
            train, evaluation = self._hold_out("", self._opened[corpus.data] if corpus.data else self._default)
        if isinstance(corpus.eval_data, dict):
            return train, {name: self._opened[path] for name, path in corpus.eval_data.items()}
        return train, evaluation if corpus.eval_data is None else self._opened[corpus.eval_data]

    def _hold_out(self, name: str, dataset: Any) -> tuple[Any, Any]:
        held = min(self._corpus.holdout, len(dataset) // 20)
        if not held or self._corpus.eval_data is not None:
            return dataset, None
        # If it grew with the data, it would take samples that have been trained on.
        held = min(held, terms.kept(f"holdout {self._corpus.holdout} of {name}", held))
        if terms.kept(f"samples of {name}", len(dataset)) != len(dataset):
            _log.warning(
                f"the holdout is the end of {f'the source {name!r}' if name else 'the data'}, which has changed since "
                "the run began, so evaluations may not compare with earlier ones; --eval-data gives a set that stays"
            )
        kept = len(dataset) - held
        return Head(dataset, kept), Subset(dataset, range(kept, len(dataset)))
