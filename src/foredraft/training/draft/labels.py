"""Turns the target's texts into what the draft model reads and should predict, in its own tokens."""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate

import numpy as np

from foredraft.drafters.translated.retelling import Retelling, ends
from foredraft.text.spelling import Spelling
from foredraft.text.tokenizer import Tokenizer
from foredraft.training.draft.texts import LabelledText

PROMPT_TOKENS = 384  # of a longer prompt, the draft model reads the start and the end
REPLY_TOKENS = 640  # and of a longer reply, it learns the start


class Labeller:
    """Labels texts for one draft model, which may or may not have the target's tokenizer."""

    def __init__(self, draft: Tokenizer, target: Tokenizer, vocab_size: int, context_length: int) -> None:
        """The sizes are the draft model's."""
        self._retelling = None
        if target.first_difference(draft):
            self._retelling = Retelling(spelling := Spelling(draft), Spelling(target))
            self._first_token = lru_cache(1 << 16)(lambda text: next(iter(spelling.split(text)), -1))
        self._vocab_size, self._context_length = vocab_size, context_length
        self._window = min(PROMPT_TOKENS, context_length // 2)

    def __call__(self, text: LabelledText) -> LabelledText:
        if self._retelling:
            text = self._translated(text, self._retelling)
        # The target's vocabulary may have more padding than the draft model's.
        prompt = [token if token < self._vocab_size else 0 for token in ends(text.prompt, self._window)]
        length = min(REPLY_TOKENS, self._context_length - len(prompt))
        choices, logprobs = text.choices[:length], text.logprobs[:length]
        known = (choices >= 0) & (choices < self._vocab_size)
        return LabelledText(prompt, np.where(known, choices, 0), np.where(known, logprobs, -np.inf))

    def _translated(self, text: LabelledText, retelling: Retelling) -> LabelledText:
        """Spells the reply again. Each rival becomes the draft model's token for the start of its text.

        Where one of the draft model's tokens starts inside one of the target's, its rivals are those that
        begin as that one did.
        """
        draft, target, reply = retelling.draft, retelling.target, text.reply
        while reply and not target[reply[-1]]:  # the end of a turn has no text to learn
            reply.pop()
        whole = retelling.text_of(reply)
        starts = [0, *accumulate(len(retelling.text_of([token])) for token in reply)]
        result = LabelledText.given(retelling.prompt(text.prompt, self._window), draft.split(whole))
        offset = 0
        for place, token in enumerate(result.reply):
            offset = whole.find(draft[token], offset)  # a byte that the draft model lacks has been left out
            source = bisect_right(starts, offset, hi=len(reply)) - 1
            written = whole[starts[source] : offset]
            result.logprobs[place] = text.logprobs[source]
            for rank, rival in enumerate(map(target.__getitem__, text.choices[source, 1:].tolist()), 1):
                goes_on = rival.startswith(written) and rival != written
                result.choices[place, rank] = self._first_token(rival[len(written) :]) if goes_on else -1
            offset += len(draft[token])
        return result
