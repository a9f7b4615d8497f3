"""The target's text as a draft model with another tokenizer and chat template is given it."""

from collections.abc import Iterable
from typing import TypeVar

from foredraft.drafters.draft_model import tokens_to_skip
from foredraft.text.spelling import Spelling
from foredraft.text.turn_marks import PLAIN_MARKS, retell, turn_marks

Text = TypeVar("Text", str, list[int])


class Retelling:
    """Rewrites the target's tokens for a draft model. Drafting and distilling must do so alike."""

    def __init__(self, draft: Spelling, target: Spelling) -> None:
        self.draft, self.target = draft, target
        self.target_marks = turn_marks(target.tokenizer)
        self._draft_marks = turn_marks(draft.tokenizer) if draft.tokenizer.is_for_chat else None

    def text_of(self, tokens: Iterable[int]) -> bytes:
        """The bytes of these target tokens. A special token reads as a line break."""
        return b"".join([self.target[token] or b"\n" for token in tokens])

    def prompt(self, tokens: list[int], window: int) -> list[int]:
        """The start and the end of the conversation, in the draft model's own template and tokens."""
        tokenizer, text = self.draft.tokenizer, self.target.tokenizer.decode(tokens, special=True)
        if self.target_marks:
            text = retell(text, self.target_marks, self._draft_marks or PLAIN_MARKS)
        return ends(tokenizer.encode_prompt(ends(text, 8 * window)), window) or tokenizer.encode("\n")


def ends(text: Text, window: int) -> Text:
    """A text without the middle that does not fit in the window."""
    return text[: window // 16] + text[window // 16 + tokens_to_skip(len(text), window) :]
