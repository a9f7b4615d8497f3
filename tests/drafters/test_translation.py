"""Draft models whose tokenizer is not the target's."""

import json
import random
import shutil

import pytest
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from support import MEDIUM, PLAIN, SHORT_PROMPTS, SMALL, byte_tokenizer, save_model
from support.toy import ArrayScores, FixedCosts, ToyEngine, ToyTarget
from support.vocabularies import sentencepiece_tokenizer
from tokenizers import decoders

from foredraft import Engine, Sampling, Speculation
from foredraft.drafters.draft_model import ModelDrafter
from foredraft.drafters.translated import TranslatedModel
from foredraft.text.token_map import TokenMap
from foredraft.text.tokenizer import Tokenizer, TokenizerParts

TREE = Speculation("fixed", width=2, ngram=False)


def wrapped(pipeline):
    return Tokenizer(TokenizerParts(pipeline, {}, None))


def of_pieces(*pieces):
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    pipeline.decoder = decoders.Fuse()
    return wrapped(pipeline)


def test_tokens_are_matched_by_text_across_kinds_of_tokenizer():
    pieces, by_byte = wrapped(sentencepiece_tokenizer()), wrapped(byte_tokenizer())
    matched = TokenMap(pieces.token_texts(), by_byte.token_texts())
    assert matched[pieces.id_of("▁a")] == by_byte.encode(" a")
    assert matched[pieces.id_of("<s>")] == by_byte.encode("<s>")
    assert matched[pieces.id_of("<0xE8>")] == matched[9999] == []


LETTERS, WORDS = ["a", "b", "c", "\n"], ["c", "abc", "a", "b", "ab", "?"]


def following(pieces, seen=None):
    """Logits for a text that runs abcabc..., whose longer pieces are a little less likely."""

    def logits(tokens):
        text = "".join(pieces[token] for token in tokens)
        if seen is not None:
            seen.append(text)
        rest = {"a": "bca", "b": "cab"}.get(text[-1], "abc")
        return [9.0 * rest.startswith(piece) - len(piece) / 9 for piece in pieces]

    return logits


def translated(own, theirs, seen=None, context=2000, **options):
    model = ToyTarget(following(own, seen), len(own), **options)
    model.context_length = context
    return model, TranslatedModel(model, of_pieces(*own), of_pieces(*theirs), len(theirs))


def test_the_draft_model_reads_the_same_text_in_its_own_tokens():
    seen = []
    drafter = ModelDrafter(translated(LETTERS, WORDS, seen)[1], FixedCosts(0.05, 0.001, 0))
    engine = ToyEngine(ToyTarget(following(WORDS), len(WORDS)), [drafter])
    reply = engine.generate([1, 4, 0] * 9, Sampling(0, max_tokens=21), Speculation("fixed"))
    assert reply.stats.tokens_per_round == 5
    assert all(len(text) > 54 and ("abc" * 40).startswith(text) for text in seen)


def test_guesses_that_start_with_the_same_token_are_added_up():
    model, adapter = translated(WORDS, LETTERS)
    model.extend = lambda batch: ArrayScores([[1.0, 0.5, 0.5, 0.0, -9.0, 5.0]])
    ids, logits = adapter.extend([]).top([0], 6)
    assert ids.tolist() == [[0, 2, 1, 4, 4, 4]] and logits[0, 0] == pytest.approx(1.193, abs=1e-3)


@settings(max_examples=40)
@given(
    prompts=st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=9) | st.just([1] * 300), max_size=4),
    context=st.sampled_from([24, 2000]),
    capacity=st.sampled_from([40, 10**6]),
    trees=st.booleans(),
    acceptance=st.sampled_from(["exact", "rejection"]),
)
def test_the_draft_models_limits_hold_however_long_the_spelling(
    prompts, context, capacity, trees, acceptance
):
    seen = []
    model, adapter = translated(LETTERS, WORDS, seen, context, capacity=capacity, scores_trees=trees)
    drafter = ModelDrafter(adapter, FixedCosts(0.05, 0.001, 0))
    engine = ToyEngine(ToyTarget(following(WORDS), len(WORDS)), [drafter])
    sampling = Sampling(0 if acceptance == "rejection" else 4, seed=1, max_tokens=7)
    speculation = Speculation("fixed", width=3, acceptance=acceptance)
    requests = [engine.add(prompt, sampling, speculation) for prompt in prompts]
    for _ in range(30):
        engine.core.step()
    assert [r.output for r in requests] == [engine.generate(p, sampling, PLAIN).token_ids for p in prompts]
    assert all(len(text) <= context for text in seen) and not model.live


def permute_ids(folder):
    """Makes the same model with its ordinary tokens renumbered."""
    description = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, added = description["model"]["vocab"], len(description["added_tokens"])
    old_ids = [
        *range(added),
        *random.Random(0).sample(range(added, len(vocabulary)), len(vocabulary) - added),
    ]
    new_ids = {old: new for new, old in enumerate(old_ids)}
    description["model"]["vocab"] = {text: new_ids[old] for text, old in vocabulary.items()}
    (folder / "tokenizer.json").write_text(json.dumps(description))
    tensors = load_file(folder / "model.safetensors")
    tables = {name: t[old_ids] for name, t in tensors.items() if "embed_tokens" in name or "lm_head" in name}
    save_file(tensors | tables, folder / "permuted")
    (folder / "permuted").replace(folder / "model.safetensors")


def test_a_model_with_its_ids_permuted_drafts_as_well_as_before(tiny, tiny_copy):
    permute_ids(tiny_copy)
    options = {"threads": 1, "weights": "bf16", "draft_weights": "bf16"}
    same, permuted = Engine.load(tiny, tiny, **options), Engine.load(tiny, tiny_copy, **options)
    for temperature in (0, 0.7, 0):  # the last finds its prompt in the prefix cache
        sampling = Sampling(temperature, seed=1, max_tokens=40, ignore_eos=True)
        before, after = (engine.generate("naïve <s>語 " * 5, sampling, TREE) for engine in (same, permuted))
        assert after.token_ids == before.token_ids and after.drafted_by == before.drafted_by
        assert after.stats.tokens_per_round > 2


def test_a_draft_model_that_needs_pytorch_leaves_the_target_native(tiny, tmp_path):
    config = transformers.GPT2Config(
        vocab_size=259, n_embd=16, n_layer=1, n_head=2, n_positions=32, bos_token_id=0
    )
    save_model(transformers.AutoModelForCausalLM, config, tmp_path)
    sentencepiece_tokenizer().save(str(tmp_path / "tokenizer.json"))
    engine, sampling = (
        Engine.load(tiny, tmp_path, threads=1),
        Sampling(seed=1, max_tokens=30, ignore_eos=True),
    )
    reply = engine.generate("ab " * 20, sampling, TREE)
    assert engine.setup.backend == "native" and reply.stats.drafted_by["model"] > 30
    assert reply.token_ids == Engine.load(tiny, threads=1).generate("ab " * 20, sampling, PLAIN).token_ids


@pytest.mark.slow
def test_smollm2_with_its_ids_permuted_keeps_its_tokens_a_round(tmp_path):
    shutil.copytree(Engine.load(SMALL).checkpoint.description.source.folder, tmp_path, dirs_exist_ok=True)
    permute_ids(tmp_path)
    sampling, rounds = Sampling(0, max_tokens=48), []
    for draft in (SMALL, tmp_path):
        replies = Engine.load(MEDIUM, draft).generate_batch(SHORT_PROMPTS[:4], sampling, TREE)
        rounds.append(sum(reply.stats.rounds for reply in replies))
    print("rounds:", rounds)
    assert rounds[0] >= 0.95 * rounds[1]


@pytest.mark.slow
def test_gpt2_drafts_for_smollm2():
    engine, sampling = Engine.load(MEDIUM, "openai-community/gpt2"), Sampling(0, max_tokens=48)
    reply = engine.generate(SHORT_PROMPTS[0], sampling, TREE)
    assert reply.token_ids == engine.generate(SHORT_PROMPTS[0], sampling, PLAIN).token_ids
    assert reply.stats.tokens_per_round > 1.3
