"""Splits a reply into reasoning, content and tool calls. Where its chunks end makes no difference."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from foredraft.text.call_reader import read_calls
from foredraft.text.reply_formats import Function, ReplyFormat

# Where a reply begins: afresh, in reasoning that the prompt has opened, or in the middle of either text.
Opening = Literal["start", "opened", "reasoning", "content"]

_ARGUMENT_KEYS = ("parameters", "arguments")


class Piece(NamedTuple):
    kind: Literal["reasoning", "content", "call"]
    text: str  # for a call, its arguments as JSON
    name: str = ""


class _Wait(Exception):
    """More text is needed to tell what the unread text is."""


class ReplyParser:
    """Each state reads what it can of the unread text, and returns the next state.

    A call is given when it is whole. One that is malformed, cut off or to an unknown function stays text.

    Some models write their calls before they close their reasoning, or never close it. So calls that end
    the reasoning are given. Those that more reasoning follows may be only a draft, and are given only if
    the reply then ends with no answer.
    """

    def __init__(
        self, form: ReplyFormat, functions: Iterable[Function] = (), opening: Opening = "start"
    ) -> None:
        self._reasoning_format, self._call_format = form
        self._functions = {function.name: function for function in functions}
        self._opens = [marker for marker in form.calls.opens if marker and self._functions]
        if form.calls.inline and any(function.strict for function in self._functions.values()):
            self._opens = self._opens[:1]  # the grammar watches for no other
        self._controls = form.control_tokens(with_calls=bool(self._functions))
        self._unread, self._ended, self._awaits_call = "", False, False
        self._pieces: list[Piece] = []
        self._drafted: list[Piece] = []  # the reasoning's last calls, until there is an answer
        self._early: list[tuple[str, Any]] = []  # calls given from the reasoning, which the answer may repeat
        self._state: Callable[[], Any] = {
            "start": self._start,
            "opened": self._open_reasoning,
            "reasoning": self._reasoning,
            "content": self._text,
        }[opening]

    @property
    def thinking(self) -> bool:
        return self._state in (self._open_reasoning, self._reasoning, self._call_in_reasoning)

    def push(self, text: str, last: bool = False, hidden: str | None = None) -> list[Piece]:
        """`hidden` is the text of a special token, which decoding leaves out. It counts if it is a marker."""
        text += hidden if hidden and hidden in self._controls else ""
        self._unread, self._ended, self._pieces = self._unread + text, last, []
        if self._awaits_call and not last and not any(end in text for end in "}]>"):
            return []  # every call ends in one of those, so a long one is not read again for each token
        self._awaits_call = False
        try:
            while self._unread:
                self._state = self._state()
        except _Wait:
            assert not last
        return self._pieces + (self._drafted if last else [])

    def _start(self) -> Any:
        if self._skip([self._reasoning_format.open]):
            return self._open_reasoning
        # With reasoning turned off, a model may close it once more.
        return self._gap if self._skip([self._reasoning_format.close]) else self._answer

    def _open_reasoning(self) -> Any:
        self._unread = self._unread.lstrip()
        reopened = self._skip([self._reasoning_format.open])
        return self._reasoning if self._unread and not reopened else self._open_reasoning

    def _reasoning(self) -> Any:
        close, opens = self._reasoning_format.close, self._opens if self._call_format.inline else []
        self._give_until("reasoning", [close, *opens])
        if (marker := self._next([close, *opens])) == close:
            self._skip([close])
            return self._gap
        return self._call_in_reasoning if marker else self._reasoning

    def _call_in_reasoning(self) -> Any:
        """Reads ahead through a run of calls, as what follows them tells what they are."""
        start, calls, end = self._read_calls(0)
        if not calls:
            self._give("reasoning", start)
            return self._reasoning
        close, closes = self._reasoning_format.close, self._call_format.closes
        while (marker := self._next([close, *closes, *self._opens], end)) and marker != close:
            if marker in closes:
                end = self._unread.index(marker, end) + len(marker)
                continue
            _, more, after = self._read_calls(end)
            if not more:
                break
            calls, end = calls + more, after
        if marker != close and self._unread[end:].strip():
            self._give("reasoning", end)
            self._drafted = calls
            return self._reasoning
        self._pieces += calls
        self._early, self._drafted = [(call.name, json.loads(call.text)) for call in calls], []
        self._unread = self._unread[end:].lstrip().removeprefix(close)
        return self._gap

    def _gap(self) -> Any:
        self._unread = self._unread.lstrip()
        return self._answer if self._unread else self._gap

    def _answer(self) -> Any:
        return self._call if self._functions and self._call_format.bare and self._next("{") else self._text

    def _text(self) -> Any:
        skipped = self._reasoning_format.skipped
        # A channel can open anywhere. "<think>" is also ordinary text, which an answer may quote.
        channels = [self._reasoning_format.open] if skipped else []
        if not (markers := [*channels, *skipped, *self._opens]):
            self._give("content", len(self._unread))
            return self._text
        self._give_until("content", markers)
        if (marker := self._next(markers)) in skipped:
            self._skip(skipped)
        return self._call if marker in self._opens else self._start if marker else self._text

    def _call(self) -> Any:
        start, calls, end = self._read_calls(0)
        # With no marker, an object that only has a name is more likely an answer.
        if not calls or not (start or any(f'"{key}"' in self._unread[:end] for key in _ARGUMENT_KEYS)):
            self._give("content", start)
            return self._text
        for call in calls:
            if self._early and (made := (call.name, json.loads(call.text))) in self._early:
                self._early.remove(made)
            else:
                self._pieces.append(call)
        self._unread, self._drafted = self._unread[end:], []
        return self._after_call

    def _after_call(self) -> Any:
        self._unread = self._unread.lstrip()
        return self._after_call if self._skip(self._call_format.closes) or not self._unread else self._start

    def _read_calls(self, at: int) -> tuple[int, list[Piece], int]:
        """Where the marker that comes next ends, the calls after it, and where they end."""
        marker, form = self._next(self._opens, at) or "", self._call_format
        start = self._unread.index(marker, at) + len(marker)
        # Text that only mentions the marker must not hold the stream back until the reply ends.
        names = [lead + name for lead in {form.lead.strip(), ""} for name in self._functions]
        if not self._next(names if form.head else "{[", start):
            return start, [], start
        try:
            calls, length = read_calls(self._unread[start:], form, self._functions)
        except (ValueError, RecursionError):
            if self._ended:
                return start, [], start
            self._awaits_call = True
            raise _Wait from None
        return start, [Piece("call", arguments, name) for name, arguments in calls], start + length

    def _next(self, markers: Sequence[str], at: int = 0) -> str | None:
        """The marker that comes next, after any white space."""
        text = self._unread[at:].lstrip()
        found = next((marker for marker in markers if text.startswith(marker)), None)
        if not found and not self._ended and any(marker.startswith(text) for marker in markers):
            raise _Wait
        return found

    def _skip(self, markers: Sequence[str]) -> bool:
        if marker := self._next(markers):
            self._unread = self._unread.lstrip().removeprefix(marker)
        return bool(marker)

    def _give(self, kind: Literal["reasoning", "content"], length: int) -> None:
        if length:
            if kind == "content" and self._unread[:length].strip():
                self._drafted = []
            self._pieces.append(Piece(kind, self._unread[:length]))
            self._unread = self._unread[length:]

    def _give_until(self, kind: Literal["reasoning", "content"], markers: Sequence[str]) -> None:
        """Keeps back the white space before a marker, and whatever may yet become one."""
        text = self._unread
        ends = [at for marker in markers if (at := text.find(marker)) >= 0]
        if not self._ended:
            tails = range(max(len(text) - max(map(len, markers)), 0), len(text) + 1)
            ends.append(next(at for at in tails if any(marker.startswith(text[at:]) for marker in markers)))
        self._give(kind, len(text[: min(ends)].rstrip()) if ends else len(text))
