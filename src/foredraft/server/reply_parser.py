"""Splits a reply into reasoning, content and tool calls. Where its pieces end makes no difference."""

import re
from collections.abc import Callable, Collection
from typing import Any, Literal, NamedTuple

from foredraft.json_text import STRICT

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
MARKERS = (THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE)

_ARGUMENTS = re.compile(r'"(?:arguments|parameters)"\s*:\s*')


class Piece(NamedTuple):
    kind: Literal["reasoning", "content", "call"]
    text: str  # of a call, its arguments as the model wrote them
    name: str = ""


class _Wait(Exception):
    """What the unread text is cannot be told until more comes."""


class ReplyParser:
    """Each state reads what it can of the unread text, and returns the next state.

    A call is given when its JSON is whole. One that is malformed, cut off or to an unknown tool stays text.
    """

    def __init__(self, tools: Collection[str], thinking: bool) -> None:
        """`thinking` says that the prompt has opened the reasoning."""
        self._tools = tools
        self._unread, self._ended = "", False
        self._pieces: list[Piece] = []
        self._state: Callable[[], Any] = self._open_reasoning if thinking else self._start

    @property
    def thinking(self) -> bool:
        return self._state in (self._open_reasoning, self._reasoning)

    def push(self, text: str, last: bool = False) -> list[Piece]:
        self._unread, self._ended, self._pieces = self._unread + text, last, []
        try:
            while self._unread:
                self._state = self._state()
        except _Wait:
            assert not last
        return self._pieces

    def _start(self) -> Any:
        return self._open_reasoning if self._skip(THINK_OPEN) else self._answer

    def _open_reasoning(self) -> Any:
        self._unread = self._unread.lstrip()
        return self._reasoning if self._unread else self._open_reasoning

    def _reasoning(self) -> Any:
        self._give_until("reasoning", THINK_CLOSE)
        return self._gap if self._skip(THINK_CLOSE) else self._reasoning

    def _gap(self) -> Any:
        self._unread = self._unread.lstrip()
        return self._answer if self._unread else self._gap

    def _answer(self) -> Any:
        """Llama 3 calls with bare JSON, in place of an answer."""
        if not self._tools:
            return self._text
        if self._comes(PYTHON_TAG):
            start = self._unread.index(PYTHON_TAG) + len(PYTHON_TAG)
        elif self._comes("{"):
            start = 0
        else:
            return self._text
        return self._after_call if self._give_calls(start, bare=True) else self._text

    def _text(self) -> Any:
        if not self._tools:
            self._give("content", len(self._unread))
            return self._text
        self._give_until("content", CALL_OPEN)
        if self._comes(CALL_OPEN):
            start = self._unread.index(CALL_OPEN) + len(CALL_OPEN)
            if self._give_calls(start, bare=False):
                return self._after_call
            self._give("content", start)
        return self._text

    def _after_call(self) -> Any:
        return self._after_call if self._skip(CALL_CLOSE) or self._skip(";") else self._gap

    def _comes(self, marker: str) -> bool:
        """Whether it is next, after any white space."""
        text = self._unread.lstrip()
        if len(text) < len(marker) and marker.startswith(text) and not self._ended:
            raise _Wait
        return text.startswith(marker)

    def _skip(self, marker: str) -> bool:
        if found := self._comes(marker):
            self._unread = self._unread.lstrip().removeprefix(marker)
        return found

    def _give(self, kind: Literal["reasoning", "content"], length: int) -> None:
        if length:
            self._pieces.append(Piece(kind, self._unread[:length]))
            self._unread = self._unread[length:]

    def _give_until(self, kind: Literal["reasoning", "content"], marker: str) -> None:
        """Keeps back the white space before the marker, and whatever may yet become the marker."""
        text = self._unread
        if (end := text.find(marker)) < 0:
            if self._ended:
                return self._give(kind, len(text))
            tails = range(max(len(text) - len(marker), 0), len(text) + 1)
            end = next(at for at in tails if marker.startswith(text[at:]))
        self._give(kind, len(text[:end].rstrip()))

    def _give_calls(self, start: int, bare: bool) -> bool:
        text = self._unread[start:].lstrip()
        try:
            value, end = STRICT.raw_decode(text)
            calls = [
                self._call(entry, text[:end], bare) for entry in (value if type(value) is list else [value])
            ]
        except (ValueError, RecursionError):
            if self._ended:
                return False
            raise _Wait from None
        if not calls or not all(calls):
            return False
        self._pieces += filter(None, calls)
        self._unread = text[end:]
        return True

    def _call(self, entry: Any, text: str, bare: bool) -> Piece | None:
        if not isinstance(entry, dict) or not isinstance(name := entry.get("name"), str):
            return None
        arguments = entry.get("arguments", entry.get("parameters", None if bare else {}))
        if name not in self._tools or not isinstance(arguments, dict):
            return None
        for key in _ARGUMENTS.finditer(text):
            value, end = STRICT.raw_decode(text, key.end())
            if repr(value) == repr(arguments):  # not ==, to which 1 is true
                return Piece("call", text[key.end() : end], name)
        return None if arguments else Piece("call", "{}", name)
