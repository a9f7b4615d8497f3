"""Whole models and heads on the cuda back end: against transformers, and a row at a time."""

import numpy as np
import pytest
import torch
from support import PLAIN, make_checkpoint, prefill_logits, reference_logits, user, vision
from support.architectures import Informed
from support.cuda import MINUTE, load, use_gpu
from support.families import VARIANTS, make_variant, row_errors
from support.ggufs import write_gguf
from support.head_cases import Case
from support.heads import random_tensors, reference_head_logits, save_head

from foredraft import Engine, Sampling, Speculation
from foredraft.decoding.draft_sampler import DraftSampler
from foredraft.decoding.protocols import Rows

pytestmark = pytest.mark.filterwarnings("ignore:the draft head guessed")

TOKENS = np.random.default_rng(0).integers(3, 259, 19).tolist()
TREE = Speculation("fixed", depth=2, width=2, ngram=False)
TWO_LAYERS = MINUTE | {"num_hidden_layers": 2}
DELTA = TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"]}
ON_THE_GPU = [variant for variant in VARIANTS if not variant.startswith(("gemma2", "mistral3", "lfm"))]
QUICK = {
    "dense": lambda folder: make_checkpoint(folder, "qwen3", **MINUTE | {"hidden_size": 264}),
    "windowed": lambda folder: make_checkpoint(folder, "mistral", sliding_window=5, **MINUTE),
    "mixture": lambda folder: make_variant(folder, "qwen3-moe", **MINUTE),
    "gated delta": lambda folder: make_variant(
        folder,
        "qwen3.5",
        **DELTA | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 12},
    ),
}


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    return use_gpu(monkeypatch)


def assert_exact_and_right(target, reference, tolerance):
    """A row has the same bits in a prompt, in a tree beside another sequence, and alone."""
    whole = prefill_logits(target, TOKENS)
    errors = row_errors(whole, reference_logits(reference, TOKENS))
    assert np.median(errors) < tolerance and errors.max() < 4 * tolerance

    main, other = target.open([]), target.open([])
    target.reserve(main, 32), target.reserve(other, 32)
    target.extend([Rows.chain(main, TOKENS[:14])])
    target.keep(main, range(14))
    drafts, path = [draft for token in TOKENS[14:17] for draft in (5, token)], [1, 3, 5]
    scores = target.extend(
        [Rows.chain(other, TOKENS[:2], [1]), Rows(main, drafts, [-1, -1, 1, 1, 3, 3], path)]
    )
    assert np.array_equal([scores.logits(row) for row in range(4)], whole[[1, 14, 15, 16]])
    target.keep(main, path)
    for row in (17, 18):
        assert np.array_equal(target.extend([Rows(main, [TOKENS[row]], [-1], [0])]).logits(0), whole[row])
        target.keep(main, [0])


@pytest.mark.parametrize("kind", QUICK)
def test_rows_are_independent_and_agree_with_transformers(tmp_path, kind):
    reference = QUICK[kind](tmp_path)
    assert_exact_and_right(load(tmp_path).target, reference, 0.01)


def test_so_are_a_q4_k_files(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
    reference = make_checkpoint(tmp_path, "qwen3", **MINUTE | sizes)
    engine = load(write_gguf(tmp_path / "model.gguf", reference, tmp_path, "Q4_K"))
    assert engine.setup.weights.startswith("Q4_K")
    assert_exact_and_right(engine.target, reference, 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [*ON_THE_GPU, "gemma3_text", "qwen2"])
def test_so_are_every_other_familys(tmp_path, variant):
    if variant in VARIANTS:
        # Two of Granite's experts nearly tie in one row, where bf16 takes the other. So it takes them all.
        steady = {"num_experts_per_tok": 5} if variant.startswith("granite ") else {}
        # Phi-4's factors of LongRoPE are for the usual size of head.
        fewer_heads = {} if variant == "phi4-mini" else {"num_attention_heads": 2}
        reference = make_variant(tmp_path, variant, **fewer_heads | steady)
    else:
        reference = make_checkpoint(tmp_path, variant, **TWO_LAYERS)
    assert_exact_and_right(load(tmp_path).target, reference, 0.02)


def test_drafts_batches_and_cached_prefixes_leave_a_seeded_reply_as_it_is(tmp_path):
    make_checkpoint(tmp_path, **MINUTE)
    engine = load(tmp_path, drafter := Informed(), weights="q8")
    prompts, sampling = (
        [TOKENS[:3], TOKENS[3:5]],
        Sampling(0.8, top_p=0.9, seed=1, max_tokens=5, ignore_eos=True),
    )
    plain = [engine.generate(prompt, sampling, PLAIN).token_ids for prompt in prompts]
    drafter.replies = dict(zip(map(tuple, prompts), plain, strict=True))
    replies = engine.generate_batch(prompts, sampling, TREE)
    assert [reply.token_ids for reply in replies] == plain
    assert all(
        reply.stats.accepted and reply.stats.rejected and reply.stats.cached_tokens for reply in replies
    )
    on_cpu = Engine.load(tmp_path, backend="native", weights="bf16", threads=1)
    assert on_cpu.generate(prompts[0], sampling, PLAIN).token_ids == plain[0]


@pytest.fixture
def guesses(monkeypatch):
    """For every node that a drafter scores: its drafts, and the best ids and logits."""
    seen, guess = [], DraftSampler.guess

    def guessed(sampler, node, best, logits):
        seen.append((sampler._sampler.position, node.path(), np.array(best), np.array(logits)))
        return guess(sampler, node, best, logits)

    monkeypatch.setattr(DraftSampler, "guess", guessed)
    return seen


def test_an_eagle3_head_agrees_with_its_reference(tmp_path, guesses):
    reference, tensors = (
        make_checkpoint(tmp_path / "model", **MINUTE | {"num_hidden_layers": 3}),
        random_tensors(),
    )
    engine = load(tmp_path / "model", save_head(tmp_path / "head", tensors, inputs_of=[0, 1, 2]))
    reply = engine.generate(TOKENS[:4], Sampling(0, max_tokens=4, ignore_eos=True), TREE)
    assert {len(drafts) for _, drafts, _, _ in guesses} == {0, 1}
    for position, drafts, best, logits in guesses:
        text = TOKENS[:4] + reply.token_ids[:position]
        expected = reference_head_logits(reference, tensors, text, drafts, (0, 1, 2))
        np.testing.assert_allclose(logits, expected[best], atol=0.05)
        assert logits[0] == pytest.approx(expected.max().item(), abs=0.05)


@torch.no_grad()
@pytest.mark.parametrize(
    "name",
    [
        "dspark qwen3 deepspec",
        pytest.param("dflash2 qwen3 specforge", marks=pytest.mark.thorough),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in (
                "qwen qwen3_5_text",
                "assistant gemma4_text ordered",
                "dflash gemma3_text causal=true specforge",
            )
        ),
    ],
)
@pytest.mark.thorough
def test_the_other_heads_agree_with_theirs(tmp_path, guesses, name):
    case = Case(name, tmp_path)
    reply = load(case.folder, case.publish()).generate(
        TOKENS[:3], Sampling(0, max_tokens=4, ignore_eos=True), TREE
    )
    assert {len(drafts) for _, drafts, _, _ in guesses} == {0, 1}
    for position, drafts, best, logits in guesses:
        tokens = torch.tensor([TOKENS[:3] + reply.token_ids[:position] + drafts])
        depth = min(2, 3 - position) if name.startswith("d") else len(drafts) + 1
        expected = case.head(tokens, case.head.read(tokens), 2 + position, depth)[len(drafts), 0]
        np.testing.assert_allclose(logits, expected[best], atol=0.08)


@pytest.mark.slow
@torch.no_grad()
def test_an_images_tokens_see_each_other_as_in_transformers(tmp_path):
    """The image's own rows are compared, since they change most when they cannot see ahead."""
    model, processor = vision.make(tmp_path, vision.gemma3)
    chat = user([{"type": "image", "image": (picture := vision.picture(0))}])
    inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    engine = load(tmp_path, weights="bf16")
    tokens, images = engine.chat.image_reader.read(processor.apply_chat_template(chat), [picture])
    sequence, rows = engine.target.open([]), range(len(tokens))
    engine.target.reserve(sequence, len(tokens))
    scores = engine.target.extend([Rows.chain(sequence, tokens, rows, images)])
    errors = row_errors(np.stack([scores.logits(row) for row in rows]), model(**inputs).logits[0].numpy())
    assert errors.max() < 0.02
