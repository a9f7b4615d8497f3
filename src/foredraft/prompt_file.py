"""Reads a file of prompts: JSON Lines, a JSON array, or one prompt a line."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.checkpoints.chat_template import Message
from foredraft.checkpoints.files import read_text
from foredraft.engine import Engine
from foredraft.errors import InputError

_PROMPT_KEYS = ("prompt", "messages", "turns", "conversations", "conversation")
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
}
_LOOKS_LIKE_JSON = re.compile(r"""\s*(\[\s*[{"\]]|\{\s*["'}]|\{\s*\w+\s*:)""")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


@dataclass(frozen=True)
class PromptRecord:
    task: str
    messages: list[Message]
    place: str  # where in the file, for errors

    def encode(self, engine: Engine) -> list[int]:
        """Its token ids as a prompt, which leave room for a reply."""
        with self.blamed():
            templated = engine.tokenizer.has_chat_template or len(self.messages) > 1
            ids = engine.encode(self.messages if templated else self.messages[0].get("content", ""))
            if not 0 < len(ids) < engine.target.context_length:
                raise InputError(f"{len(ids)} tokens do not fit a context of {engine.target.context_length}")
        return ids

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self.place}: {error}") from None


def read_prompts(path: Path) -> list[PromptRecord]:
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or _LOOKS_LIKE_JSON.match(text):
        entries = list(_json_entries(text, path))
    else:
        lines = enumerate(text.split("\n"), 1)
        entries = [(f"{path}, line {number}", line.strip()) for number, line in lines if line.strip()]
    if not entries:
        raise InputError(f"{path} holds no prompts")
    return [_record(entry, place) for place, entry in entries]


def _json_entries(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """JSON values one after another, on however many lines each. An array gives its items."""
    decoder, at, line = json.JSONDecoder(), 0, 1
    while (gap := _BETWEEN_RECORDS.match(text, at)) and gap.end() < len(text):
        line += gap.group().count("\n")
        place = f"{path}, line {line}"
        try:
            value, at = decoder.raw_decode(text, gap.end())
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
        except RecursionError:
            raise InputError(f"{place}: nested too deeply to be a prompt") from None
        except ValueError as error:
            raise InputError(f"{place}: {error}") from None
        line += text.count("\n", gap.end(), at)
        if not isinstance(value, list):
            yield place, value
        elif value and all(isinstance(item, dict) and _is_message(_message(item, place)) for item in value):
            yield place, {"messages": value}
        else:
            yield from ((f"{place}, item {number}", item) for number, item in enumerate(value, 1))


def _folded(entry: Any, place: str) -> Any:
    """An object's keys match in any letter case, and a null counts as absent."""
    if not isinstance(entry, dict):
        return entry
    fields: dict[str, Any] = {}
    for key, value in entry.items():
        if value is not None and fields.setdefault(key.strip().lower(), value) != value:
            raise InputError(f'{place}: "{key}" is given twice with different values; keep one')
    return fields


def _is_message(fields: dict[str, Any]) -> bool:
    return "role" in fields and not any(key in fields for key in _PROMPT_KEYS)


def _message(entry: Any, place: str) -> Any:
    """OpenAI's form of a message that may be in ShareGPT's."""
    message = _folded(entry, place)
    if isinstance(message, dict) and "role" not in message:
        message = {_SHAREGPT_KEYS.get(key, key): value for key, value in message.items()}
    if isinstance(message, dict) and isinstance(message.get("role"), str):
        role = message["role"].strip().lower()
        message["role"] = _SHAREGPT_ROLES.get(role, role)
    return message


def _opens_with(messages: Any, prompt: Any, place: str) -> bool:
    """Some data sets repeat a conversation's first question as its "prompt"."""
    opening = [_message(message, place) for message in messages[:2]] if isinstance(messages, list) else []
    return any(isinstance(m, dict) and str(m.get("content")).strip() == str(prompt).strip() for m in opening)


def _record(entry: Any, place: str) -> PromptRecord:
    fields = {"prompt": entry} if isinstance(entry, str) else _folded(entry, place)
    keys = [key for key in _PROMPT_KEYS if key in fields] if isinstance(fields, dict) else []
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
    if isinstance(value, list):
        value = [_message(message, place) for message in value]
    messages: list[Message]
    if isinstance(value, str) and value.strip():
        messages = [{"role": "user", "content": value}]
    elif (
        isinstance(value, list)
        and value
        and all(isinstance(m, dict) and isinstance(m.get("role"), str) for m in value)
    ):
        messages = value
    else:
        raise InputError(f'{place}: "{keys[0]}" must hold text, or messages with a "role" and "content"')
    if (system := fields.get("system")) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    return PromptRecord(str(fields.get("task", fields.get("category", "prompts"))).strip(), messages, place)
