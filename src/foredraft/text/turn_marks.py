"""Rewrites a conversation from one model's chat template into another's, given only its text.

The marks between turns are found by rendering a sample. So it works for a prompt that came as token ids,
and for one whose reply has begun.
"""

import calendar
import re
from itertools import takewhile
from typing import NamedTuple

from foredraft.text.chat_template import try_render
from foredraft.text.tokenizer import Tokenizer

_SLOT = "SLOT"  # a sample's message
_NAMES_IN_DATES = (*calendar.month_name, *calendar.month_abbr, *calendar.day_name, *calendar.day_abbr)
_PART_OF_DATE = re.compile(rf"\b(?:\d+|{'|'.join(filter(None, _NAMES_IN_DATES))})\b")


class TurnMarks(NamedTuple):
    """The text that a chat template puts around each message."""

    opening: str  # all that precedes the first question, with any default system message
    to_assistant: str  # between a question and its answer
    to_user: str  # between an answer and the next question
    system_opening: str = ""  # what precedes a system message
    after_system: str = "\n\n"  # between that and the first question

    def find_opening(self, text: str) -> re.Match[str] | None:
        """The opening in a conversation of any day, since some templates put today's date in it."""
        return re.match(r"\w+".join(map(re.escape, _PART_OF_DATE.split(self.opening))), text)


# For a draft model that has no template.
PLAIN_MARKS = TurnMarks("Question: ", "\n\nAnswer: ", "\n\nQuestion: ")


def turn_marks(tokenizer: Tokenizer) -> TurnMarks | None:
    """The marks of a model's template, or None if it has no template or one that does not mark turns."""

    def between(*roles: str) -> list[str]:
        text = try_render(tokenizer.render_chat, [{"role": role, "content": _SLOT} for role in roles], {})
        parts = tokenizer.decode(tokenizer.encode(text), special=True).split(_SLOT)
        return parts if len(parts) == len(roles) + 1 else []

    if not (chat := between("user", "assistant", "user")):
        return None
    opening, before_answer, to_user, before_reply = chat
    # What only one of the two has, such as an empty reasoning block, belongs to the answer.
    to_assistant = _shared_start(before_answer, before_reply)
    if not to_assistant.strip() or not to_user.strip():
        return None
    return TurnMarks(opening, to_assistant, to_user, *between("system", "user")[:2])


def retell(text: str, source: TurnMarks, destination: TurnMarks) -> str:
    """A conversation's text with other marks, less any default system message. Other text stays as it is."""
    if source.to_assistant not in text:
        return text
    if usual := source.find_opening(text):
        opening, text = destination.opening, text[usual.end() :]
    else:
        text = text.removeprefix(_shared_start(text, source.system_opening or source.opening))
        system, found, question = text.partition(source.after_system)
        if found and source.after_system.strip() and source.to_assistant not in system:
            opening, text = destination.system_opening + system + destination.after_system, question
        else:
            opening = destination.opening
    marks = {source.to_assistant: destination.to_assistant, source.to_user: destination.to_user}
    # SentencePiece starts a message with a space, which other templates do not have.
    pattern = f"({'|'.join(map(re.escape, marks))}) ?"
    return opening + re.sub(pattern, lambda found: marks[found[1]], text)


def _shared_start(a: str, b: str) -> str:
    return "".join(pair[0] for pair in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))
