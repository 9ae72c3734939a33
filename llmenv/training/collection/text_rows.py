"""Reading prompts and completions, as messages or plain text, from JSON Lines, a table or Parquet."""

from collections.abc import Iterator
from pathlib import Path
from sys import intern
from typing import Any, NamedTuple

from llmenv.common.errors import InputError
from llmenv.common.files.records import Records, Scan
from llmenv.common.files.skips import Skips
from llmenv.common.files.tables import Fields, TextTable, cell, column_key, open_table
from llmenv.common.files.text import Text, open_text
from llmenv.common.quoting import quote
from llmenv.prompting.chat import Conversation, Message
from llmenv.prompting.exchange import Exchange

_COLUMNS = ("messages", "prompt", "completion")
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class TextRow(NamedTuple):
    exchanges: list[Exchange]
    """One for each message that is taught."""
    position: str
    """What the row says its position is, or nothing."""
    options: str
    """The prompt options as JSON, in a row that llmenv made."""


def holds_completions(path: Path) -> bool:
    if path.suffix == ".parquet":
        return True
    with open_text(path) as text:
        table = _table(text)
    return table is not None and not set(_COLUMNS).isdisjoint(map(column_key, table.columns))


def read_completions(path: Path, position_name: str, skips: Skips) -> Iterator[TextRow]:
    """Rows with `prompt` and `completion`, or with `messages`, of which each one from the assistant is taught."""

    def parse(row: Fields | InputError) -> TextRow:
        if isinstance(row, InputError):
            raise row
        return TextRow(_exchanges(row), cell(row, position_name), _own_options(row))

    def scan(text: Text) -> Scan:
        table = _table(text)
        assert table is not None
        # Reading a cell drops the spaces around it, and they are tokens.
        if not any(line.lstrip().startswith("{") for line in text.head):
            raise InputError(f"{text.name}: write prompts and completions as JSON Lines or Parquet, not as a table")
        return Scan(table.records, lambda _, record: parse(table.to_row(record)), "prompt and completion")

    if path.suffix == ".parquet":
        rows = Scan(enumerate(_parquet_rows(path), 1), lambda _, row: parse(row), "prompt and completion")
        return rows.parse_all(str(path), skips)
    return Records(path, scan, skips)


def _own_options(row: Fields) -> str:
    return intern(cell(row, "options")) if cell(row, column_key("format_version")) else ""


def _table(text: Text) -> TextTable | None:
    return open_table(text, _COLUMNS, lambda _: None)


def _parquet_rows(path: Path) -> Iterator[Fields]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise InputError(f"{path}: Parquet needs pyarrow: install llmenv with its `parquet` extra") from None
    try:
        for batch in parquet.ParquetFile(path).iter_batches(1024):
            yield from ({column_key(name): value for name, value in row.items()} for row in batch.to_pylist())
    except (ArrowException, OSError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def _exchanges(row: Fields) -> list[Exchange]:
    prompt, completion = row.get("prompt"), row.get("completion")
    if completion is None and row.get("messages") is not None:
        messages, first = _messages(row["messages"], "messages"), 1
    elif not prompt or not completion:
        raise InputError("a row needs 'prompt' and 'completion', or 'messages', and they cannot be empty")
    elif isinstance(prompt, str) and isinstance(completion, str):
        return [Exchange(_text(prompt, "prompt"), _text(completion, "completion"))]
    else:
        messages = _messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, "prompt")
        first = len(messages)
        answer = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        messages += _messages(answer, "completion")
    taught = [n for n in range(first, len(messages)) if messages[n].role == "assistant" and messages[n].content]
    if not taught:
        raise InputError("no message from the assistant follows the prompt")
    return [Exchange(messages[:n], messages[n].content) for n in taught]


def _messages(value: Any, name: str) -> Conversation:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        kinds = "a list" if name == "messages" else "a text, or a list"
        raise InputError(f"'{name}' must be {kinds} of messages, each with a role and a content")
    messages = []
    for each in value:
        if (role := str(each.get("role")).lower()) not in _ROLES:
            raise InputError(f"a role in '{name}' is {quote(role)}, not system, user or assistant")
        content = _text(each.get("content"), name)
        if thought := each.get("reasoning_content"):
            content = f"<think>\n{_text(thought, name).strip()}\n</think>\n\n{content}"
        messages.append(Message(_ROLES[role], content))  # type: ignore[arg-type]
    return messages


def _text(value: Any, name: str) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in value):
        value = "".join(part["text"] for part in value)
    if not isinstance(value, str):
        raise InputError(f"'{name}' holds something other than text")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InputError(f"'{name}' holds half of a surrogate pair, which is no character") from None
    return value
