"""The lookup drafters and the depth policies."""

import numpy as np
import pytest
from support.toy import ToyEngine, ToyTarget

from foredraft import Sampling, Speculation
from foredraft.decoding.planning.policies import Adaptive, DepthPolicy, Tiers
from foredraft.drafters.ngram import NgramDrafter, NgramIndex
from foredraft.drafters.prediction import PredictionDrafter

FILE = np.random.default_rng(0).integers(1, 40, 200).tolist()


def recite(reply, prompt=(0,), prediction=(), **options):
    """Decodes with a target that says `reply` whatever was drafted."""
    target = ToyTarget(lambda tokens: np.eye(50)[reply[len(tokens) - len(prompt)]], 50)
    engine = ToyEngine(target, [PredictionDrafter(lambda _: prediction), NgramDrafter()])
    speculation = Speculation(prediction="x" if prediction else None, **options)
    result = engine.generate(list(prompt), Sampling(0, max_tokens=len(reply)), speculation)
    assert result.token_ids == reply
    return result


@pytest.mark.parametrize(
    ("edited", "new_tokens"),
    [
        (FILE, 0),
        ([*FILE[:80], 45, *FILE[81:]], 1),
        ([*FILE[:80], 45, 46, 47, *FILE[80:]], 3),
        (FILE[:50] + FILE[150:], 0),
        (FILE[100:] + FILE[:100], 0),
        ([45, 46, 47, 48, *FILE], 4),
    ],
)
def test_a_prediction_finds_its_place_after_an_edit(edited, new_tokens):
    reply = recite(edited, prediction=FILE, ngram=False, policy="fixed", depth=50)
    assert reply.stats.rounds <= 4 + new_tokens + 6


def test_the_prediction_is_credited_before_ngrams():
    stats = recite(FILE, prompt=FILE, prediction=FILE).stats
    assert stats.accepted_by == {"prediction": stats.accepted} and stats.accepted > 150


def test_ngrams_draw_on_the_prompt_and_the_output():
    assert recite(FILE, prompt=FILE).stats.tokens_per_round > 5
    twice = recite(FILE + FILE).from_draft
    assert sum(twice[:200]) < 20 and sum(twice[200:]) > 160


def test_ngrams_prefer_the_longest_match():
    index = NgramIndex()
    index.catch_up([1, 2, 3, 4, 9, 3, 5])
    assert index.guess((7, 2, 3)).tokens == [4]
    assert index.guess((7, 7, 3)).tokens == [5]
    assert index.guess((7,)) is None


def test_ngram_work_is_linear_even_in_a_text_of_one_token():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            item = super().__getitem__(index)
            self.reads += len(item) if isinstance(index, slice) else 1
            return item

    index, tokens = NgramIndex(), Counted()
    for _ in range(3000):
        tokens.append(7)
        index.catch_up(tokens)
    assert tokens.reads < 40 * len(tokens)


def depths(policy, accepted_counts):
    history = []
    for accepted in accepted_counts:
        policy.observe(policy.depth, min(accepted, policy.depth))
        history.append(policy.depth)
    return history


def test_adaptive_moves_by_one_within_its_bounds():
    policy = Adaptive(depth=4, min_acceptance=0.4)
    assert depths(policy, [0] * 6) == [3, 2, 1, 1, 1, 1]
    assert depths(policy, [9] * 9) == [1, 1, 1, 1, 2, 3, 4, 4, 4]
    assert depths(Adaptive(4, 0.4), [2] * 8) == [4] * 8


@pytest.mark.parametrize(
    ("accepted", "expected"),
    [
        ([0] * 10, [15, 11, 7, 4, 4]),  # under 2 tokens a round
        ([1] * 8, [15, 11, 7]),  # under 3, and none fully accepted
        ([2] * 8, [15, 15, 15]),
        ([0] * 9 + [9] * 4, [15, 11, 7, 4, 4, 7, 11, 15]),  # a third fully accepted
    ],
)
def test_tiers(accepted, expected):
    assert depths(DepthPolicy.of(Speculation("tiers"), []), accepted) == [4] * 5 + expected


def test_tiers_rise_when_rounds_fill_three_quarters_of_the_block():
    policy = Tiers(5, 16)
    depths(policy, [0] * 9)
    assert depths(policy, [3] * 6) == [4, 4, 4, 4, 4, 7]


def test_tiers_follow_a_heads_own_blocks():
    head = NgramDrafter()
    head.block_sizes = (3, 10)
    assert depths(DepthPolicy.of(Speculation("tiers"), [head]), [0] * 9) == [2] * 5 + [9, 7, 2, 2]
