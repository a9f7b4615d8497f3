"""Guesses with a model that has another tokenizer, and perhaps another chat template.

Its guesses are texts. Each becomes the target's token for the start of that text, or a longer token that
several guesses spell together.
"""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from foredraft.decoding.drafter import Frontier
from foredraft.decoding.node import Guess, Node
from foredraft.decoding.planning.costs import PassCosts
from foredraft.decoding.protocols import MAX_PASS_ROWS, LanguageModel
from foredraft.decoding.request import Request
from foredraft.decoding.tree import Tree
from foredraft.drafters.catching_up import BACKLOG_ROWS, CatchingUpDrafter, DraftState
from foredraft.drafters.draft_model import WINDOW
from foredraft.drafters.shortlist import Shortlist
from foredraft.drafters.translated.correction import Corrected, Correction
from foredraft.drafters.translated.reading import OPEN_PIECES, Piece, Reading
from foredraft.drafters.translated.retelling import Retelling
from foredraft.text.spelling import Spelling
from foredraft.text.token_map import TokenMap
from foredraft.text.tokenizer import Tokenizer
from foredraft.text.turn_marks import TurnMarks

_CANDIDATES = 24, 48  # the fewest and the most of the draft model's tokens after each piece
_HEALED = 8  # and of those that would have taken an earlier piece's place
_NEGLIGIBLE = 0.002  # a less likely way for a guess to go on is left out
_IMPOSSIBLE = 1e-12
_MISSPELT = 0.01  # how often a target writes a text in tokens that its tokenizer would not give
_BRANCH_CHANCE = 0.03  # a guess this likely is offered in its other spellings too
_JOIN_CHANCE = 0.05  # if this much rides on how a guess goes on, another pass finds out
_JOIN_PASSES = 2
_PASSES_RATE = 0.15  # quick, since a call may cost three times as much once the text turns to Chinese


class _Continuation(NamedTuple):
    text: bytes  # that follows a node
    probability: float
    after: Piece | None = None  # with `token`, where the draft model would read on. None if it need not.
    token: int = -1


@dataclass(kw_only=True)
class _Draft(DraftState):
    reading: Reading
    read: int  # how many of the request's tokens
    guesses: dict[Node, Corrected] = field(default_factory=dict)  # this round's


class TranslatedDrafter(CatchingUpDrafter[_Draft]):
    """Drafts with a model that has another tokenizer than the target's."""

    name = "model"
    model: LanguageModel[Any]

    def __init__(
        self,
        model: LanguageModel[Any],
        costs: PassCosts,
        draft: Tokenizer,
        target: Tokenizer,
        shortlist: Shortlist | None = None,
    ) -> None:
        super().__init__(model, costs, shortlist)
        self._spelling, self._target_spelling = Spelling(draft), Spelling(target)
        self._map, self._correction = TokenMap(self._spelling, self._target_spelling), Correction()
        self._retelling = Retelling(self._spelling, self._target_spelling)
        self._text_of = self._retelling.text_of
        self._end_of_turn = _end_of_turn(target, self._retelling.target_marks)
        self._window = min(WINDOW, model.context_length * 3 // 4)
        self._passes = 1.0  # what a call of `propose` has lately cost, in passes with a row for each node
        self._shortlist.translate_with(lambda tokens: self._spelling.split(self._text_of(tokens)))

    def cost(self, rows: int, context: int, requests: int = 1) -> float:
        return self._passes * self.costs.seconds(rows, min(context, self._window * requests), requests)

    def backlog(self, request: Request) -> float:
        draft = self._drafts.get(request)
        unread = len(request.tokens) + (draft.reading.backlog - draft.read if draft else 0)
        unread = min(unread, self._window)
        return self.costs.seconds(unread, unread // 2) if unread > BACKLOG_ROWS else 0.0

    def propose(self, frontier: Frontier) -> list[Guess | None]:
        self._shortlist.prepare(frontier)
        asked = [(tree, node) for tree, nodes in frontier if self._is_ready(tree.request) for node in nodes]
        readings = {tree.request: self._drafts[tree.request].reading for tree, _ in asked}
        start = time.perf_counter()
        tips = [readings[tree.request].piece_after(self._text_of(node.path())) for tree, node in asked]
        passes = self._read(readings)
        found = [self._continuations(node, tip) for (_, node), tip in zip(asked, tips, strict=True)]
        for _ in range(_JOIN_PASSES):
            for (tree, node), continuations in zip(asked, found, strict=True):
                self._queue_joins(readings[tree.request], continuations, node.chance if tree.prunable else 1)
            passes += self._read(readings)
            found = [[longer for each in some for longer in self._joined(each)] for some in found]
        guesses = {
            node: self._guess(tree.request, node, continuations)
            for (tree, node), continuations in zip(asked, found, strict=True)
        }
        context = sum(reading.length for reading in readings.values())
        if asked:
            taken = sum(self.costs.seconds(rows, context, len(readings)) for rows in passes)
            one_pass = self.costs.seconds(len(asked), context, len(readings))
            self._passes += _PASSES_RATE * (max(taken / one_pass, 0.1) - self._passes)
        if passes:
            seconds = (time.perf_counter() - start) / len(passes)
            self.costs.observe(round(sum(passes) / len(passes)), context, len(readings), seconds)
        return [guesses.get(node) for _, nodes in frontier for node in nodes]

    def commit(self, tree: Tree, path: Sequence[Node]) -> None:
        request = tree.request
        if (draft := self._drafts.get(request)) and self.name in tree.root.guesses:
            for node, chosen in zip(path, request.tokens[-len(path) :], strict=True):
                if node in draft.guesses and not request.private:
                    self._correction.learn(draft.guesses[node], chosen)
            draft.guesses = {}
            self._append(request, draft)
        self._shortlist.learn(tree, path, self.name)

    def _append(self, request: Request, draft: _Draft) -> None:
        draft.reading.append(self._text_of(request.tokens[draft.read :]))
        draft.read = len(request.tokens)

    def _is_ready(self, request: Request) -> bool:
        if (draft := self._drafts.get(request)) and draft.reading.in_round:
            return True
        if draft and draft.read < len(request.tokens):  # it sat out some rounds
            self._append(request, draft)
        return bool(self._catch_up(request))

    def _behind(self, request: Request, draft: _Draft) -> int:
        return draft.reading.backlog

    def _is_outgrown(self, request: Request, draft: _Draft) -> bool:
        return draft.reading.length + OPEN_PIECES >= min(self.model.context_length, 2 * self._window)

    def _open(self, request: Request) -> _Draft:
        read = self._whole_characters(request.tokens)
        prompt = self._retelling.prompt(request.tokens[:read], self._window)
        reading = Reading(self.model, self._spelling, prompt, request.cache_salt)
        self._append(request, draft := _Draft(reading.sequence, reading=reading, read=read))
        return draft

    def _prefill(self, request: Request, draft: _Draft, most: int) -> None:
        draft.reading.prefill(most)

    def _whole_characters(self, tokens: list[int]) -> int:
        """How many of the tokens can be decoded: the last few may hold only the start of a character."""
        decode, counts = (
            self._target_spelling.tokenizer.decode,
            range(len(tokens), max(len(tokens) - 4, 0), -1),
        )
        whole = (
            count for count in counts if not decode(tokens[max(count - 4, 0) : count]).endswith("\ufffd")
        )
        return next(whole, len(tokens))

    def _read(self, readings: dict[Request, Reading]) -> list[int]:
        """Runs the model on the queued pieces. Gives the number of rows in each pass."""
        passes = []
        while any(reading.queued for reading in readings.values()):
            batch, pieces = [], list[Piece]()
            for request, reading in readings.items():
                if reading.queued and len(pieces) < MAX_PASS_ROWS:
                    rows, taken = reading.take_rows(MAX_PASS_ROWS - len(pieces))
                    batch.append(rows)
                    pieces += taken
                    request.stats.draft_passes += 1
            scores = self.model.extend(batch)
            wanted = max(request.draft_sampler.candidates for request in readings)
            ids, logits = scores.top(range(len(pieces)), int(np.clip(wanted, *_CANDIDATES)))
            totals = np.logaddexp.reduce(logits, axis=1, keepdims=True)
            for row, (piece, probabilities) in enumerate(zip(pieces, np.exp(logits - totals), strict=True)):
                piece.likeliest = list(zip(ids[row].tolist(), probabilities.tolist(), strict=True))
                piece.logits, piece.log_total = scores.logits(row), float(totals[row, 0])
            passes.append(len(pieces))
        return passes

    def _continuations(self, node: Node, tip: Piece | None) -> list[_Continuation]:
        """What may follow the text that ends with `tip`, with probabilities that add up to 1.

        The text may also end inside one of the draft model's tokens: " light" may be the start of
        " lighthouse", which it would have guessed a row earlier. That is known as token healing.
        """
        if not tip:
            return []
        found = [_Continuation(self._spelling[token], p, tip, token) for token, p in tip.likeliest]
        piece, written, logprob = tip, b"", 0.0
        for _ in range(OPEN_PIECES):
            if not (before := piece.parent) or before.logits is None or not self._spelling[piece.token]:
                break
            written = self._spelling[piece.token] + written
            logprob += float(before.logits[piece.token]) - before.log_total
            if logprob == -math.inf:  # the token is not on the shortlist, so nothing can be compared with it
                break
            longer = self._spelling.longer(written)
            longer = longer[longer < len(before.logits)]
            logits = before.logits[longer]
            for at in np.argsort(-logits)[:_HEALED].tolist():
                odds, token = math.exp(min(logits[at] - before.log_total - logprob, 50)), int(longer[at])
                if odds > _NEGLIGIBLE:
                    found.append(_Continuation(self._spelling[token][len(written) :], odds, before, token))
            piece = before
        found = [
            each
            if _starts_apart(each.text) or self._map.may_follow(node.token, each.text)
            else each._replace(probability=_MISSPELT * each.probability)
            for each in found
        ]
        total = sum(each.probability for each in found)
        return [each._replace(probability=each.probability / total) for each in found]

    def _queue_joins(self, reading: Reading, continuations: list[_Continuation], chance: float) -> None:
        for text, probability, after, token in continuations:
            stake = probability * chance if text else 0
            if after and stake > _JOIN_CHANCE and stake * sum(self._map.joins(text).values()) > _JOIN_CHANCE:
                reading.child(after, token)

    def _joined(self, continuation: _Continuation) -> list[_Continuation]:
        """Extends a guess by what the draft model has read after it, while that stays one target token."""
        text, probability, after, token = continuation
        piece = after.children.get(token) if after and text else None
        if not piece or not self._map.joins(text):
            return [continuation]
        longer = [
            _Continuation(text + self._spelling[following], probability * p, piece, following)
            for following, p in piece.likeliest
            if p > _NEGLIGIBLE and self._spelling[following] and not _starts_apart(self._spelling[following])
        ]
        return [*longer, _Continuation(text, probability - sum(each.probability for each in longer))]

    def _guess(self, request: Request, node: Node, continuations: list[_Continuation]) -> Guess | None:
        shares: defaultdict[int | None, float] = defaultdict(float)
        for text, probability, after, _ in continuations:
            joins = self._map.joins(text) if after and text and probability > _BRANCH_CHANCE else {}
            for token, share in joins.items():
                shares[token] += probability * share
            first = self._map.first(text) if text else self._end_of_turn
            shares[first] += probability * (1 - sum(joins.values()))
        guessed = {token: p for token, p in shares.items() if token is not None and p > _IMPOSSIBLE}
        if not guessed:
            return None
        corrected = self._drafts[request].guesses[node] = self._correction.apply(
            request, node.recent, guessed
        )
        ids = sorted(corrected.logits, key=corrected.logits.__getitem__, reverse=True)
        logits = np.array([corrected.logits[token] for token in ids], np.float32)
        return request.draft_sampler.guess(node, np.array(ids), logits)


def _end_of_turn(tokenizer: Tokenizer, marks: TurnMarks | None) -> int | None:
    """The special token that ends an answer, which need not be the one that ends a text."""
    following = tokenizer.encode(marks.to_user) if marks else []
    return next((token for token in following if tokenizer.hidden_text(token)), tokenizer.end_token)


def _starts_apart(text: bytes) -> bool:
    return not text or (text.startswith(b" ") and not text.isspace())
