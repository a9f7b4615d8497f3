"""The torch back end against transformers' own `generate`, in float32."""

import json
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import PLAIN, SHORT_PROMPTS, SMALL, edit_config, make_checkpoint
from support.architectures import FAMILIES, Informed, greedy, make_family
from support.torch_backend import DEVICES, TREE, ids, load

from foredraft import Engine, InputError, Sampling, Speculation
from foredraft.backends.torch import attention
from foredraft.backends.torch.kv_cache import KVCache
from foredraft.backends.torch.pretrained import Pretrained
from foredraft.backends.torch.scores import TorchScores
from foredraft.checkpoints.checkpoint import Description

PROMPTS = [np.random.default_rng(size).integers(3, 259, size).tolist() for size in (1, 6, 19, 140)]


def check_every_way(folder, reference, prompts, tokens, device):
    expected = [greedy(reference.to(device), prompt, tokens) for prompt in prompts]
    assert all(len(set(reply)) > 2 for reply in expected)  # a reply that repeats one token shows little
    drafter, sampling = Informed(), Sampling(0, max_tokens=tokens, ignore_eos=True)
    drafter.replies = dict(zip(map(tuple, prompts), expected, strict=True))
    engine = load(folder, drafter, device)
    assert ids(engine.generate_batch(prompts, sampling, PLAIN)) == expected
    accepted = []
    for drafter.wrong_every in (10**9, 3, 1):
        engine.clear_cache()
        together = engine.generate_batch(prompts, sampling, TREE)
        alone = engine.generate(prompts[-1], sampling, TREE)
        assert ids([*together, alone]) == [*expected, expected[-1]]
        accepted.append(alone.stats.accepted)
    assert accepted[0] > accepted[1] > accepted[2] == 0
    return engine


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_ids_are_transformers(tmp_path, family, device):
    engine = check_every_way(tmp_path, make_family(tmp_path, family), PROMPTS, 20, device)
    assert type(engine.target).__name__ == FAMILIES[family][0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["openai-community/gpt2", SMALL])
@pytest.mark.thorough
def test_greedy_ids_are_transformers_on_published_weights(name, device):
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    encode = transformers.AutoTokenizer.from_pretrained(name).encode
    prompts = [encode("The river"), encode("In 1969, two people walked on")]
    assert check_every_way(name, reference, prompts, 11, device).target.scores_trees


@pytest.mark.parametrize(
    ("family", "small"),
    [
        ("gemma2", "gemma2"),
        ("qwen3_5_text", "qwen3_5_text"),
        ("mixtral", "qwen3_5_text"),
        ("lfm2", "mixtral"),
    ],
)
@pytest.mark.thorough
def test_a_draft_model_of_any_kind_rolls_back(tmp_path, family, small):
    reference = make_family(tmp_path / "target", family)
    make_family(tmp_path / "draft", small)
    engine = load(tmp_path / "target", tmp_path / "draft")
    prompts, sampling = [prompt * 2 for prompt in PROMPTS], Sampling(0, max_tokens=20, ignore_eos=True)
    expected = [greedy(reference, prompt, 20) for prompt in prompts]
    assert ids(engine.generate_batch(prompts, sampling, Speculation("fixed", width=3))) == expected
    assert ids(engine.generate_batch(prompts, sampling)) == expected
    if family == small:  # the same weights: a state left over from a rejected draft would spoil later guesses
        wrong = Speculation("fixed", depth=3, ngram=False)
        reply = engine.generate(PROMPTS[2], Sampling(0, max_tokens=21, ignore_eos=True), wrong)
        assert reply.stats.rejected == 0 < reply.stats.accepted


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text", "lfm2"])
def test_a_later_turn_goes_on_from_the_cache(tmp_path, family):
    reference, sampling = make_family(tmp_path, family), Sampling(0, max_tokens=12, ignore_eos=True)
    engine = load(tmp_path, tmp_path)
    first = PROMPTS[2] + engine.generate(PROMPTS[2], sampling, TREE).token_ids
    for follow_up in (PROMPTS[1], PROMPTS[0]):
        reply = engine.generate(first + follow_up, sampling, TREE)
        assert reply.token_ids == greedy(reference, first + follow_up, 12)
        assert reply.stats.cached_tokens >= len(first) - 1 or follow_up is PROMPTS[0]


@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_evicted_requests_come_back_to_the_same_text(tmp_path, family):
    reference = make_family(tmp_path, family)
    prompts = [[token, *PROMPTS[3][:60]] for token in range(3, 9)]
    replies = load(tmp_path, cache_tokens=128).generate_batch(
        prompts, Sampling(0, max_tokens=40, ignore_eos=True)
    )
    assert ids(replies) == [greedy(reference, prompt, 40) for prompt in prompts]


def test_seeded_text_and_logprobs_agree_with_the_native_back_end(tiny):
    sampling = Sampling(0.9, seed=3, max_tokens=12, logprobs=3, repetition_penalty=1.2)
    ours = load(tiny, tiny).generate(PROMPTS[2], sampling, TREE)
    native = Engine.load(tiny, weights="bf16").generate(PROMPTS[2], sampling, PLAIN)
    assert ours.token_ids == native.token_ids
    assert [e.logprob for e in ours.logprobs] == pytest.approx([e.logprob for e in native.logprobs], abs=0.02)


def test_ties_go_to_the_lowest_id_and_greedy_fetches_once(monkeypatch):
    scores = TorchScores(torch.tensor([[0, 2, 1, 2, 2], [5, 5, 0, 0, 7]], dtype=torch.bfloat16))
    assert scores.top([1, 0], 3)[0].tolist() == [[4, 0, 1], [1, 3, 4]]
    fetches, fetch = [], torch.Tensor.cpu
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: fetches.append(tensor.numel()) or fetch(tensor))
    assert [scores.top([row], 1)[0].item() for row in (0, 1)] == [1, 4]
    assert fetches == [4]


def test_auto_uses_torch_only_where_it_must_and_says_what_that_means(tiny, tmp_path):
    assert Engine.load(tiny, device="cpu").setup.backend == "native"
    assert Engine.load(tiny, weights="bfloat16").setup.weights == "bfloat16"
    make_family(tmp_path, "mixtral")
    with pytest.warns(UserWarning, match="can change the text"):
        assert Engine.load(tmp_path, backend="torch", device="cpu").setup.weights == "float32"
    with warnings.catch_warnings(action="error"):
        setup = Engine.load(tmp_path, device="cpu").setup
    assert (setup.backend, setup.weights) == ("torch", "q8")
    with pytest.warns(UserWarning, match="kv_cache 'q8' is not applied"):
        assert Engine.load(tmp_path, weights="float32", kv_cache="q8").setup.weights == "float32"
    assert Engine.load(tiny, tmp_path).setup.backend == "torch"
    with pytest.raises(InputError, match="not implemented on the native back end"):
        Engine.load(tmp_path, backend="native")


def test_a_missing_extra_is_named(tmp_path):
    make_family(tmp_path, "mixtral")
    program = "import sys; sys.modules['transformers'] = None; from foredraft.cli.main import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "generate", "hi", "--model", tmp_path], capture_output=True, text=True
    )
    assert (
        done.returncode == 2
        and "'mixtral' needs transformers" in done.stderr
        and "foredraft[torch]" in done.stderr
    )


@pytest.mark.parametrize(
    ("options", "changes", "cause"),
    [
        ({"device": "cuda:99"}, {}, "cannot use device 'cuda:99'"),
        ({"device": "abacus"}, {}, "cannot use device"),
        ({"draft_weights": "q4"}, {}, "must be float32"),
        ({"weights": "q5", "device": "cpu"}, {}, "must be one of bf16, q8"),
        ({"weights": "q8"}, {"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"weights": "q8"}, {"intermediate_size": 101}, "config.json implies"),
        ({"weights": "q8"}, {"intermediate_size": 10**10}, "the weights need"),
        ({}, {"model_type": "home_made"}, "never run"),
        ({}, {"model_type": "t5"}, "decoder-only"),
        ({}, {"intermediate_size": 101}, "config.json implies"),
        ({}, {"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({}, {"intermediate_size": 10**10}, "the weights need"),
        ({}, {"hidden_size": "wide"}, "not a valid llama configuration"),
    ],
)
def test_mistakes_are_named(tiny_copy, options, changes, cause):
    edit_config(tiny_copy, **changes)
    with pytest.raises(InputError, match=cause):
        Engine.load(tiny_copy, backend="torch", **options)


def test_damaged_weights_are_refused(tiny_copy):
    tensors = load_file(tiny_copy / "model.safetensors")
    tensors["model.norm.weight"][0] = torch.nan
    save_file(tensors, tiny_copy / "model.safetensors")
    with pytest.raises(InputError, match="not finite"):
        load(tiny_copy)


def test_a_checkpoints_code_is_never_run(tmp_path):
    make_checkpoint(tmp_path)
    (tmp_path / "own.py").write_text(f"open({json.dumps(str(tmp_path / 'ran'))}, 'w')")
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "own.Model"}, attn_implementation="./own")
    assert load(tmp_path).generate(SHORT_PROMPTS[0], Sampling(0, max_tokens=2)).token_ids
    assert not (tmp_path / "ran").exists()


def test_transformers_is_not_left_to_fetch_kernels_from_the_hub(tiny):
    assert not Pretrained(Description(tiny)).load(torch.float32, torch.device("cpu")).use_kernels


def test_a_fallback_from_paged_attention_says_why(tiny, monkeypatch):
    def missing(*_):
        raise NotImplementedError("this device lacks an operator")

    monkeypatch.setattr(KVCache, "write", missing)
    with pytest.warns(UserWarning, match="one request a pass.*this device lacks an operator"):
        assert not load(tiny).target.scores_trees


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss", "deepseek_v3"])
def test_decoding_reads_long_contexts_where_they_lie(tmp_path, monkeypatch, family, device):
    monkeypatch.setitem(attention._IN_PLACE_SLOTS, device, 96)
    reference = make_family(tmp_path, family)
    engine, prompts = load(tmp_path, tmp_path, device), [[token, *PROMPTS[3][:120]] for token in (3, 4)]
    gathered, read = [], KVCache.read

    def noting(cache, name, slots):
        gathered.append(0 if isinstance(slots, slice) else slots.shape[1])
        return read(cache, name, slots)

    monkeypatch.setattr(KVCache, "read", noting)
    replies = engine.generate_batch(prompts, Sampling(0, max_tokens=48, ignore_eos=True), TREE)
    assert ids(replies) == [greedy(reference, prompt, 48) for prompt in prompts]
    assert 0 < max(gathered[len(gathered) // 2 :]) <= 64
