"""Reads a file of prompts: JSON Lines, a JSON array, a table, or one prompt a line."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from foredraft.chat.requests import Prompt
from foredraft.engine import Engine
from foredraft.errors import InputError
from foredraft.files.reading import lower_keys, read_text
from foredraft.jobs import table_file
from foredraft.jobs.json_records import JSON_SUFFIXES, is_json, opens_like_json, read_json_values
from foredraft.jobs.openai_batch import from_batch_line, is_batch_line
from foredraft.jobs.prompt_template import PromptTemplate
from foredraft.text.chat_template import Message

_PROMPT_KEYS = ("prompt", "messages", "turns", "conversations", "conversation")
_ID_KEYS = ("id", "custom_id", "question_id")
_OWN_KEYS = (*_PROMPT_KEYS, *_ID_KEYS, "system", "task", "category")
_OPTION_GROUPS = ("options", "sampling", "speculation")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard"), "assistant")
_BINARY_TABLES = (".xlsx", ".xls", ".ods", ".numbers", ".parquet")


@dataclass(frozen=True)
class PromptRecord:
    task: str
    messages: list[Message]
    place: str  # where in the file, for errors
    id: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)  # every other key
    raw: bool = False  # whether to continue its text with no chat template
    columns: Mapping[str, Any] = field(default_factory=dict)  # the record as the file has it

    def prompt(self, engine: Engine, system: str | None = None, raw: bool = False) -> Prompt:
        """The prompt for the engine. `system` applies if the record has no system message."""
        messages, raw = self.messages, raw or self.raw
        if system is not None and not self.raw and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": system}, *messages]
        text = messages[0].get("content") if len(messages) == 1 else None
        if isinstance(text, str) and (raw or not engine.tokenizer.is_for_chat):
            return text
        if raw:
            raise InputError("--raw takes one text, not a conversation")
        return messages

    def encode(self, engine: Engine, chat_template_kwargs: Mapping[str, Any] | None = None) -> list[int]:
        """The prompt's token ids. Refuses a prompt that leaves no room for a reply."""
        with self.blamed():
            ids = engine.encode(self.prompt(engine), chat_template_kwargs)
            if not 0 < len(ids) < engine.target.context_length:
                raise InputError(f"{len(ids)} tokens do not fit a context of {engine.target.context_length}")
        return ids

    def blamed(self) -> AbstractContextManager[None]:
        """Puts the record's place before the message of an InputError."""
        return _blamed(self.place)


@dataclass(frozen=True)
class BadRecord:
    problem: str  # with its place
    id: Any
    columns: Mapping[str, Any]


def read_prompts(path: Path) -> list[PromptRecord]:
    """Reads a file's prompts, and refuses the file if any record is bad."""
    records = []
    for entry in read_entries(path):
        if isinstance(entry, BadRecord):
            raise InputError(entry.problem)
        records.append(entry)
    return records


def read_entries(
    path: Path, template: PromptTemplate | None = None, encoding: str | None = None
) -> list[PromptRecord | BadRecord]:
    """Reads every record, good or bad. One with no id gets its number, from 1."""
    suffix = path.suffix.lower()
    if suffix in _BINARY_TABLES:
        raise InputError(f"{path} is not text; save it as CSV UTF-8, or as JSON Lines")
    text, named_table = read_text(path, encoding), suffix in table_file.TABLE_SUFFIXES
    if suffix in JSON_SUFFIXES or (not named_table and (opens_like_json if template else is_json)(text)):
        rows = list(_json_rows(text, path, template))
    elif named_table or template or table_file.has_columns(text, ["prompt"]):
        rows = list(_table_rows(text, path, template))
    else:
        rows = list(_text_rows(text, path))
    if not rows:
        raise InputError(f"{path} holds no prompts")
    return [_entry(row, place, number, template) for number, (place, row) in enumerate(rows, 1)]


class _Cells(dict[str, str]):
    """A table's row, in which an empty cell counts as absent."""


def _table_rows(text: str, path: Path, template: PromptTemplate | None) -> Iterator[tuple[str, Any]]:
    for place, row in table_file.read_table(text, str(path), template.columns if template else ["prompt"]):
        yield place, InputError(f"{place}: {row}") if isinstance(row, str) else _Cells(row)


def _text_rows(text: str, path: Path) -> Iterator[tuple[str, str]]:
    if table_file.looks_like_table(text):
        doubt = f"{path} looks like a table, whose columns --template 'Summarise: {{column}}' would choose"
        if path.suffix.lower() != ".txt":
            raise InputError(f"{doubt}; for a prompt a line, put it in a .txt file")
        warnings.warn(f"{doubt}; each line is taken as a prompt", stacklevel=1)
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"{path}, line {number}", line.strip()


def _json_rows(text: str, path: Path, template: PromptTemplate | None) -> list[tuple[str, Any]]:
    """The rows of a JSON file, each with its place. An array gives its items, unless it is a conversation."""
    rows: list[tuple[str, Any]] = []
    for place, value in read_json_values(text, path):
        if not isinstance(value, list):
            rows.append((place, value))
        elif value and not template and all(isinstance(item, dict) and _is_message(item) for item in value):
            rows.append((place, {"messages": value}))
        else:
            rows += [(f"{place}, item {number}", item) for number, item in enumerate(value, 1)]
    names = list({key: 0 for _, row in rows if isinstance(row, dict) for key in row})
    if template and names and table_file.missing(template.columns, names):
        raise table_file.missing_columns(str(path), template.columns, names)
    return rows


def _entry(row: Any, place: str, number: int, template: PromptTemplate | None) -> PromptRecord | BadRecord:
    identity: Any = number
    columns = {"prompt": row} if isinstance(row, str) else row if isinstance(row, dict) else {}
    try:
        if isinstance(row, InputError):
            raise row
        given = columns
        if type(row) is _Cells:  # a header may spell max_tokens as "Max tokens"
            given = {
                re.sub(r"[ -]", "_", table_file.column_key(k)): v.strip() or None for k, v in row.items()
            }
        if template:  # the other columns are data, even one that is named "temperature"
            given = {k: v for k, v in given.items() if k.strip().lower() in (*_ID_KEYS, *_OPTION_GROUPS)}
        fields, raw = _folded(given, place), False
        identity = next((fields[key] for key in _ID_KEYS if key in fields), number)
        if template:
            with _blamed(place):
                fields["prompt"] = template.fill(columns)
        elif is_batch_line(fields) and fields.keys().isdisjoint(_PROMPT_KEYS):
            body = _folded(fields["body"], place)
            with _blamed(place):
                fields, raw = from_batch_line(fields, body)
        elif type(row) is _Cells and "prompt" not in fields:
            raise InputError(f'{place}: "prompt" is empty')
        return replace(_record(fields, place, identity), raw=raw, columns=columns)
    except InputError as error:
        return BadRecord(str(error), identity, columns)


@contextmanager
def _blamed(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _folded(entry: Any, place: str) -> Any:
    """A JSON object with its keys in lower case and its nulls left out. Other values stay as they are."""
    if not isinstance(entry, dict):
        return entry
    return lower_keys((pair for pair in entry.items() if pair[1] is not None), place)


def _is_message(fields: dict[str, Any]) -> bool:
    keys = {key.strip().lower() for key, value in fields.items() if value is not None}
    return bool(keys & {"role", "from"}) and keys.isdisjoint(_PROMPT_KEYS)


def _message(entry: Any, place: str) -> Any:
    """Converts a message to OpenAI's form if it is in ShareGPT's."""
    message = _folded(entry, place)
    if isinstance(message, dict) and "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    if isinstance(message, dict) and isinstance(message.get("role"), str):
        role = message["role"].strip().lower()
        message["role"] = _SHAREGPT_ROLES.get(role, role)
        if isinstance(message.get("content"), list):
            message["content"] = [_folded(part, place) for part in message["content"]]
    return message


def _opens_with(messages: Any, prompt: Any, place: str) -> bool:
    """Whether a conversation starts with this prompt, which some data sets repeat as its "prompt"."""
    opening = [_message(message, place) for message in messages[:2]] if isinstance(messages, list) else []
    return any(isinstance(m, dict) and str(m.get("content")).strip() == str(prompt).strip() for m in opening)


def _record(fields: dict[str, Any], place: str, identity: Any) -> PromptRecord:
    keys = [key for key in _PROMPT_KEYS if key in fields]
    if keys == ["prompt", "messages"] and _opens_with(fields["messages"], fields["prompt"], place):
        keys = ["messages"]
    if len(keys) != 1:
        raise InputError(
            f'{place}: expected an object with exactly one of "prompt", "messages", "turns" and '
            '"conversations"'
        )
    value = fields[keys[0]]
    if keys == ["turns"] and isinstance(value, list) and value:
        value = value[0]  # later turns follow replies that the file does not hold
    if isinstance(value, str) and value.strip():
        value = [{"role": "user", "content": value}]
    messages = [_message(message, place) for message in value] if isinstance(value, list) else []
    if not messages or not all(isinstance(m, dict) and isinstance(m.get("role"), str) for m in messages):
        raise InputError(f'{place}: "{keys[0]}" must hold text, or messages with a "role" and "content"')
    if (system := fields.get("system")) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    groups = [key for key in _OPTION_GROUPS if isinstance(fields.get(key), dict)]
    options = [pair for pair in fields.items() if pair[0] not in (*_OWN_KEYS, *groups)]
    options += [pair for key in groups for pair in _folded(fields[key], place).items()]
    task = str(fields.get("task", fields.get("category", "prompts"))).strip()
    return PromptRecord(task, messages, place, identity, lower_keys(options, place))
