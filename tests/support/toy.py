"""A target with no tensors, whose logits are any function of the text so far."""

from dataclasses import dataclass, field

import numpy as np

from foredraft.decoding.core import Core
from foredraft.decoding.planning.costs import PassCosts
from foredraft.decoding.protocols import MAX_PASS_ROWS
from foredraft.decoding.request import Request
from foredraft.decoding.text_reader import TextReader


class ArrayScores:
    def __init__(self, rows):
        self.rows = np.array(rows, np.float32)

    def top(self, rows, k):
        ids = np.argsort(-self.rows[list(rows)], axis=1, kind="stable")[:, :k]
        return ids, np.take_along_axis(self.rows[list(rows)], ids, axis=1)

    def logits(self, row):
        return self.rows[row].copy()


@dataclass(eq=False)
class ToySequence:
    tokens: list = field(default_factory=list)
    paths: list = field(default_factory=list)  # to each uncommitted row
    reserved: int = 0

    @property
    def length(self):
        return len(self.tokens)


class ToyTarget:
    short_context = 0

    def __init__(self, logits_after, vocab_size, capacity=10**9, scores_trees=True):
        self.logits_after, self.vocab_size, self.capacity = logits_after, vocab_size, capacity
        self.scores_trees, self.context_length = scores_trees, 2000
        self.live, self.index = [], self

    def open(self, tokens, cache_salt=0):
        self.live.append(ToySequence())
        return self.live[-1]

    def match(self, tokens, salt):
        return ToySequence()

    def has_room(self, match, slots, without):
        return slots + sum(other.reserved for other in self.live if other not in without) <= self.capacity

    def restore(self, sequence, deadline):
        return True

    def reserve(self, sequence, slots):
        if slots + sum(other.reserved for other in self.live if other is not sequence) > self.capacity:
            return False
        sequence.reserved = max(slots, sequence.reserved)
        return True

    def extend(self, batch):
        assert sum(len(rows.tokens) for rows in batch) <= MAX_PASS_ROWS
        logits = []
        for rows in batch:
            sequence, first = rows.sequence, len(rows.sequence.paths)
            for token, parent in zip(rows.tokens, rows.parents, strict=True):
                assert 0 <= token < self.vocab_size
                assert self.scores_trees or parent == len(sequence.paths) - 1
                sequence.paths.append([*(sequence.paths[parent] if parent >= 0 else []), token])
            assert sequence.length + len(sequence.paths) <= sequence.reserved
            logits += [
                self.logits_after(sequence.tokens + sequence.paths[first + row]) for row in rows.wanted
            ]
        return ArrayScores(logits)

    def keep(self, sequence, path):
        kept = sequence.paths[path[-1]] if path else []
        assert [sequence.paths[row] for row in path] == [kept[: depth + 1] for depth in range(len(kept))]
        sequence.tokens, sequence.paths = sequence.tokens + kept, []

    def release(self, sequence):
        self.live.remove(sequence)

    def clear_cache(self):
        pass


class Letters:
    def push(self, token):
        return chr(ord("a") + token % 26)

    def flush(self):
        return ""

    def special_text(self, token):
        return ""


class FixedCosts(PassCosts):
    """Ignores the clock, so that the planner's choices repeat."""

    follows_clock = False

    def observe(self, *measurement):
        pass


class ToyEngine:
    def __init__(self, target, drafters, costs=None, max_batch=8, end_tokens=()):
        self.target, self.drafters, self.end_tokens = target, drafters, end_tokens
        costs = costs or FixedCosts(1.0, 0.1, 0.0)
        self.core = Core(target, drafters, costs, max_batch)
        if not costs.follows_clock:  # or real times would reach the allowance, and decide when drafters rest
            self.core._relative_costs.observe = costs.observe

    def add(self, prompt, sampling, speculation):
        request = Request(
            prompt, sampling, speculation,
            target=self.target, end_tokens=self.end_tokens, reader=TextReader(Letters(), sampling.stop),
        )  # fmt: skip
        self.core.add(request)
        return request

    def generate(self, prompt, sampling, speculation):
        request = self.add(prompt, sampling, speculation)
        while not request.over:
            request.outbox.clear()
            self.core.step()
        assert request.error is None
        return request.outbox[-1].reply


def random_logits(vocab_size, memory, seed=0, spread=2.0):
    """Logits that depend on the last `memory` tokens."""
    return lambda tokens: np.random.default_rng([seed, *tokens[-memory:]]).normal(0, spread, vocab_size)


def counting(tokens):
    return 9.0 * np.eye(50)[(tokens[-1] + 1) % 50]


def timed_target(clock, seconds):
    target = ToyTarget(counting, 50)
    target.passes, extend = [], target.extend

    def timed(batch):
        target.passes.append(sum(len(rows.tokens) for rows in batch))
        clock[0] += seconds(target.passes[-1])
        return extend(batch)

    target.extend = timed
    return target
