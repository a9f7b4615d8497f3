"""Sampling on a PyTorch device against the sampler on the host, and what crosses between them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import PLAIN

from foredraft import Engine, InputError, Sampling, Speculation
from foredraft.backends.torch import scores
from foredraft.decoding.sampler import Sampler

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True, scope="module")
def sampling_on_any_device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scores, "SAMPLING_DEVICES", (DEVICE,))
        yield


@given(
    st.sampled_from([5e-324, 0.05, 0.7, 1, 30]),
    st.sampled_from([None, -1, 0, 1, 7, 10**6]),
    st.sampled_from([0, 0.3, 0.9, 1]),
    st.sampled_from([0, 0.1, 1]),
    st.integers(-(2**63), 2**64 - 1),
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_the_device_draws_what_the_host_does(temperature, top_k, top_p, min_p, seed):
    values = np.random.default_rng(seed % 2**32).normal(0, 3, (8, 150_000 if DEVICE == "cuda" else 500))
    logits = torch.tensor(values, device=DEVICE).bfloat16()  # which has many ties
    logits[:, ::9] = -torch.inf
    sampler = Sampler(Sampling(temperature, top_k, top_p, min_p), seed, [], [], logits.shape[1])
    drawn = scores.target_scores(logits).draw([sampler.draw(row, ahead=row) for row in range(8)])
    for row, token in enumerate(drawn):
        assert token == sampler.choose(scores.TorchScores(logits), row)
        sampler.advance(token)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("top_p", [0.5, 1])
def test_logits_that_are_not_finite_are_reported(value, top_p):
    logits = torch.tensor([[0, value, 1]], device=DEVICE)
    with pytest.raises(InputError, match="not finite"):
        Sampler(Sampling(top_p=top_p), 0, [], [], 3).choose(scores.target_scores(logits), 0)


def test_a_pass_makes_one_small_transfer_however_many_requests_share_it(tiny, monkeypatch):
    engine = Engine.load(tiny, tiny, "torch", "float32", threads=1, device=DEVICE)
    prompts = [[5, 6, token] for token in range(10, 16)]
    ways = [
        Sampling(0.9, top_p=0.9 + seed % 2 / 10, seed=seed, max_tokens=12, ignore_eos=True)
        for seed in range(6)
    ]
    with monkeypatch.context() as patch:
        patch.setattr(scores, "SAMPLING_DEVICES", ())
        on_host = [reply.token_ids for reply in engine.generate_batch(prompts, ways, PLAIN)]

    passes, kind = [], type(engine.target)
    extend, fetch = kind.extend, torch.Tensor.cpu
    monkeypatch.setattr(kind, "extend", lambda model, batch: passes.append([]) or extend(model, batch))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: passes[-1].append(x.shape[-1]) or fetch(x))
    replies = engine.generate_batch(prompts, ways, Speculation("fixed", depth=3, width=2, ngram=False))
    assert [reply.token_ids for reply in replies] == on_host
    assert all(reply.stats.accepted for reply in replies)
    assert len(passes[0]) == len(prompts)  # a first token is drawn for its request alone
    assert max(map(len, passes[1:])) == 1 and len(passes) > 8
    assert max(width for widths in passes for width in widths) <= 48
