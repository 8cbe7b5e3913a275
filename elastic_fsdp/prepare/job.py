"""One run of the command: check everything that can be checked, tokenize what is left, and sum up."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice

from elastic_fsdp.data.files.data_file import PARQUET, TEXT, DataFile
from elastic_fsdp.data.files.discover import describe, find_files
from elastic_fsdp.data.files.line_file import format_by_content, parse_line, read_objects
from elastic_fsdp.data.files.parquet_file import parquet_columns
from elastic_fsdp.data.token_files.megatron import smallest_dtype
from elastic_fsdp.errors import ConfigError, DataError
from elastic_fsdp.paths import in_job_copy
from elastic_fsdp.prepare.chat import find_chat
from elastic_fsdp.prepare.documents import Reading, no_column, read_documents, read_rows
from elastic_fsdp.prepare.examples import Chat, Row
from elastic_fsdp.prepare.folder import Folder
from elastic_fsdp.prepare.pieces import PIECE_BYTES
from elastic_fsdp.prepare.tokenizer import from_pretrained, load_tokenizer
from elastic_fsdp.prepare.worker import BadFile, Job, Task
from elastic_fsdp.storage import Storage, redact
from elastic_fsdp.text import count, size

_PROBED_FILES = 64
_SURVEYED_ROWS = 100
_CHAT_PIECES = 4  # For each piece of text, since a template takes that much longer.

Runner = Callable[[Job, Sequence[Task]], None]


@dataclass(frozen=True)
class Summary:
    output: str
    documents: int
    tokens: int
    pairs: int
    dtype: str
    empty: int
    missing: int
    trained: int | None = None  # Of the tokens of chat data.

    def __str__(self) -> str:
        stored = f"{self.tokens:,} tokens of {self.dtype}, in {count(self.pairs, 'pair')} of files"
        if self.trained is None:
            left_out = f"left out {self.empty:,} empty and {self.missing:,} missing rows"
            return f"{self.output} holds {self.documents:,} documents and {stored}; {left_out}"
        return (
            f"{self.output} holds {self.documents:,} conversations and {stored} with masks; {self.trained:,} of the "
            f"tokens are trained; left out {self.missing:,} missing rows"
        )


def prepare(
    data: str,
    model: str,
    output: str,
    column: str | None = None,
    skip_missing: bool = False,
    chat_template: str | None = None,
    *,
    run: Runner,
    piece_bytes: int = PIECE_BYTES,
) -> Summary:
    """`run` carries out the tasks, and raises the first error of any."""
    files = _input_files(data, output)
    tokenizer = from_pretrained(model)
    chat = find_chat(describe(data), files, column, tokenizer, chat_template, output)
    reading = _reading(data, files, column, skip_missing, piece_bytes, chat)
    job = Job(Storage(output).uri, load_tokenizer(model, tokenizer), reading)
    folder = Folder(job, files)
    tasks = [task for task in folder.tasks if not folder.receipts[task.piece].finished]
    _probe(tasks, reading)
    folder.begin()
    done = len(folder.receipts) - len(tasks)
    print(
        f"{describe(data)}: {count(len(files), 'file')} of {reading.format}, {size(sum(file.size for file in files))}, "
        f"in {count(len(folder.receipts), 'piece')}{f', {done} of them finished before' if done else ''}",
        flush=True,
    )
    try:
        if tasks:
            run(job, tasks)
    except BadFile as error:
        folder.expect_change(error.name)
        raise DataError(f"{error}\nThe same command then goes on, and keeps the pieces before that file.") from None
    folder.finish()
    receipts = folder.receipts.values()
    pairs = [pair for receipt in receipts for pair in receipt.pairs]
    return Summary(
        output=redact(job.output),
        documents=sum(pair.documents for pair in pairs),
        tokens=sum(pair.tokens for pair in pairs),
        pairs=len(pairs),
        dtype=smallest_dtype(job.tokenizer.identity.size).name,
        empty=sum(receipt.empty for receipt in receipts),
        missing=sum(receipt.missing for receipt in receipts),
        trained=sum(pair.trained for pair in pairs) if chat else None,
    )


def _input_files(data: str, output: str) -> list[DataFile]:
    target = Storage(output)
    if target.is_local and in_job_copy(target.uri):
        raise ConfigError(
            f"--output {output} is inside the job's working directory, a temporary copy that Ray deletes; give a URL "
            "such as s3://bucket/tokens, or the absolute path of a shared directory"
        )
    inside = ConfigError(
        f"--output {redact(output)} is within --data {redact(data)}, where it would be taken for input; give a "
        "folder beside it"
    )
    if data.strip() and f"{target.uri}/".startswith(f"{Storage(data).uri}/"):
        raise inside
    files = find_files(data)
    root = Storage(files[0].folder).uri
    if any(f"{root}/{file.name}".startswith(f"{target.uri}/") for file in files):
        raise inside
    return files


def _reading(
    data: str, files: list[DataFile], column: str | None, skip_missing: bool, piece_bytes: int, chat: Chat | None
) -> Reading:
    kind = files[0].format or format_by_content(files[0])
    if chat:
        return Reading(kind, "", skip_missing, piece_bytes // _CHAT_PIECES, chat)
    if kind == TEXT:
        if column not in (None, "text"):
            raise DataError(f"{describe(data)} is plain text, which has no column {column!r}; leave --column out")
    else:
        columns = parquet_columns(files) if kind == PARQUET else _json_keys(files)
        column = columns[0] if column is None and len(columns) == 1 else column
        if columns and (column or "text") not in columns and not skip_missing:
            raise no_column(describe(data), column or "text", columns)
    return Reading(kind, column or "text", skip_missing, piece_bytes)


def _json_keys(files: list[DataFile]) -> list[str]:
    """Of all the first rows, since the very first may lack its text, and have only an id."""
    rows = (parse_line(file, line) for file in files for line in read_objects(file))
    return list(dict.fromkeys(key for row in islice(rows, _SURVEYED_ROWS) for key in row))


def _probe(tasks: Sequence[Task], reading: Reading) -> None:
    """Read the first row of files from all over the input, so that a source of another shape is named at once."""
    starts = [(file, span) for task in tasks for file, span in task.spans if not span.start]
    read = read_rows if reading.chat else read_documents
    with ThreadPoolExecutor(8) as pool:
        spread = starts[:: max(1, -(-len(starts) // _PROBED_FILES))]
        rows = list(pool.map(lambda start: next(read(start[0], start[1], reading), None), spread))
    for row in rows:
        if reading.chat and isinstance(row, Row) and not (reading.skip_missing and reading.chat.is_missing(row)):
            reading.chat.encode(row)
