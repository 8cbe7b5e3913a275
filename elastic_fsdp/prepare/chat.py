"""Whether the input is chat data, which the driver decides from its first rows."""

from collections.abc import Sequence
from typing import Any

from elastic_fsdp.data.chat.source import find_source
from elastic_fsdp.data.chat.template import ChatEncoder
from elastic_fsdp.data.files.data_file import DataFile
from elastic_fsdp.data.pretrained import chat_template
from elastic_fsdp.data.token_files.description import read_description
from elastic_fsdp.errors import ConfigError
from elastic_fsdp.prepare.examples import Chat
from elastic_fsdp.storage import Storage


def find_chat(
    name: str, files: Sequence[DataFile], column: str | None, tokenizer: Any, template: str | None, output: str
) -> Chat | None:
    """None for text. `tokenizer` is transformers' own, and `template` the flag's value."""
    source = find_source(files, column)
    if source is None:
        if template:
            raise ConfigError(f"--chat-template has no effect, since {name} is read as text; leave it out")
        return None
    earlier = read_description(Storage(output))
    date = earlier.settings.get("date") if earlier else None
    encoder = ChatEncoder(tokenizer, chat_template(template) if template else None, date)
    objection = source.objection(encoder.encode)  # Which also shows the template's notices.
    if source.text_column not in (None, "input_ids") and not template and not (earlier and earlier.chat):
        reason = "the output was begun that way" if earlier else objection
        if reason:
            print(f"{name}: taking all of column {source.text_column!r} as text, and not as chat data: {reason}")
            return None
    return Chat(source.reader, encoder, max(tokenizer.get_vocab().values()) + 1)
