"""The lookup drafters and the depth policies."""

import tracemalloc

import numpy as np
import pytest
from support.toy import ToyEngine, ToyTarget

from foredraft import Sampling, Speculation
from foredraft.decoding.planning.policies import Adaptive, DepthPolicy, Tiers
from foredraft.drafters.ngram import NgramDrafter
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


def test_ngrams_keep_within_their_budget_however_long_the_prompt(monkeypatch):
    monkeypatch.setattr("foredraft.drafters.ngram.MAX_TOKENS", 500)
    prompt = [*np.random.default_rng(1).integers(1, 40, 1500).tolist(), *FILE]
    tracemalloc.start()
    try:
        engine = ToyEngine(
            ToyTarget(lambda tokens: np.eye(50)[FILE[len(tokens) - 1700]], 50), [NgramDrafter()]
        )
        request = engine.add(prompt, Sampling(0, max_tokens=200), Speculation())
        while request.stats.output_tokens < 100:
            request.outbox.clear()
            engine.core.step()
        held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*text_index.py")])
    finally:
        tracemalloc.stop()
    assert 500 < sum(trace.size for trace in held.traces) < 500 * 70 and request.stats.accepted > 80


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
