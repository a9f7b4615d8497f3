"""The newer families: logits against transformers, and bit for bit against themselves."""

import shutil
from functools import cache

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from support import PLAIN, edit_config, prefill_logits, reference_logits
from support.architectures import greedy
from support.families import VARIANTS, make_multimodal, make_variant, row_errors
from support.invariance import TOKENS, assert_rows_are_independent
from support.towers import TOWERS

from foredraft import Engine, InputError, Sampling, Speculation

pytestmark = pytest.mark.filterwarnings("error:.*has no option")
MAIN = [
    "gemma4",
    "gemma4 with experts",
    "qwen3.5",
    "qwen3-next",
    "qwen3-moe",
    "gpt-oss",
    "phi4-mini",
    "smollm3",
]


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    @cache
    def make(variant):
        folder = tmp_path_factory.mktemp("family")
        return folder, make_variant(folder, variant)

    return make


def logits_of(folder, **options):
    engine = Engine.load(folder, threads=1, **options)
    assert engine.setup.backend == "native"
    return prefill_logits(engine.target, TOKENS)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(variant, made, isa):
    folder, model = made(variant)
    errors = row_errors(logits_of(folder, weights="bf16"), reference_logits(model, TOKENS))
    # Where two experts nearly tie, rounding may choose the other, which spoils a few rows. avx512 may
    # round activations to bf16, and transformers in bfloat16 is off by up to 0.061 on this measure.
    assert np.quantile(errors, 0.75 if isa == "avx512" else 0.95) < (0.06 if isa == "avx512" else 0.004)


@pytest.mark.parametrize("variant", MAIN)
def test_quantized_logits_are_close(variant, made):
    folder, model = made(variant)
    most = 0.2 if variant == "qwen3-next" else 0.08  # its state carries each change of expert to later rows
    assert np.median(row_errors(logits_of(folder), reference_logits(model, TOKENS))) < most


@pytest.mark.parametrize("variant", MAIN)
def test_a_rows_bits_do_not_depend_on_its_company(variant, made):
    alone, together = (Engine.load(made(variant)[0], weights="q4", threads=n).target for n in (1, 3))
    assert_rows_are_independent(alone, together, TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["bf16", "q8"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_batch_invariance_on_every_isa(variant, weights, made, isa):
    alone, together = (Engine.load(made(variant)[0], weights=weights, threads=n).target for n in (1, 2))
    assert_rows_are_independent(alone, together, TOKENS)


@pytest.mark.parametrize("variant", MAIN)
def test_drafts_batches_and_evictions_change_nothing(variant, made):
    folder = made(variant)[0]
    sampling = Sampling(0.9, seed=1, max_tokens=70, ignore_eos=True, logprobs=2)
    prompts = [TOKENS[:60], TOKENS[:45] + TOKENS[80:], TOKENS[30:75], TOKENS[50:], TOKENS[10:70]]
    alone = Engine.load(folder, threads=1)
    expected = []
    for prompt in prompts:
        alone.clear_cache()
        expected.append(alone.generate(prompt, sampling, PLAIN))

    engine = Engine.load(folder, folder, draft_weights="q4", threads=1, cache_tokens=140)
    scheduler, evicted = engine.core.scheduler, []
    evict = scheduler.evict
    scheduler.evict = lambda request: (evicted.append(request), evict(request))
    replies = engine.generate_batch(prompts, sampling, Speculation("fixed", depth=3, width=2))
    assert evicted and sum(reply.stats.accepted for reply in replies) > 30
    assert [(x.token_ids, x.logprobs) for x in replies] == [(x.token_ids, x.logprobs) for x in expected]


@pytest.mark.parametrize("whole", TOWERS)
def test_the_text_model_of_a_multimodal_checkpoint_loads(whole, tmp_path):
    model = make_multimodal(tmp_path, whole, *TOWERS[whole])
    got = logits_of(tmp_path, backend="native", weights="bf16")
    assert np.median(row_errors(got, reference_logits(model, TOKENS))) < 0.05


def test_gemma4s_published_form_means_the_same(made, tmp_path):
    """It has the old keys, and tensors for the keys and values that the sharing layers never make."""
    folder = shutil.copytree(made("gemma4")[0], tmp_path / "copy")
    edit_config(folder, per_layer_config=None, global_head_dim=16, num_global_key_value_heads=None)
    tensors = load_file(folder / "model.safetensors")
    for name in ("k_proj", "v_proj", "k_norm"):
        tensors[f"model.layers.3.self_attn.{name}.weight"] = (
            tensors[f"model.layers.1.self_attn.{name}.weight"] + 1
        )
    save_file(tensors, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    assert np.array_equal(logits_of(folder), logits_of(made("gemma4")[0]))


def test_experts_may_be_stored_stacked(made, tmp_path):
    folder, model = made("qwen3-moe")
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert "model.layers.0.mlp.experts.0.up_proj.weight" in load_file(folder / "model.safetensors")
    save_file(model.state_dict(), copy / "model.safetensors")
    assert np.array_equal(logits_of(copy), logits_of(folder))


@pytest.mark.parametrize(
    ("variant", "change"),
    [
        ("qwen3-moe", {"hidden_act": "gelu"}),
        ("gpt-oss", {"swiglu_alpha": 1.0}),
        ("gemma4", {"hidden_activation": "relu"}),
    ],
)
def test_an_option_that_is_not_implemented_falls_to_torch(variant, change, tmp_path):
    model = make_variant(tmp_path, variant, **change)
    engine = Engine.load(tmp_path, threads=1)
    reply = engine.generate(TOKENS[:20], Sampling(0, max_tokens=6, ignore_eos=True), PLAIN)
    assert engine.setup.backend == "torch" and reply.token_ids == greedy(model, TOKENS[:20], 6)
    with pytest.raises(InputError, match=next(iter(change))):
        Engine.load(tmp_path, backend="native")


@pytest.mark.parametrize(
    ("variant", "change", "cause"),
    [
        ("qwen3.5", {"linear_num_key_heads": 3}, "must divide"),
        ("qwen3.5", {"linear_conv_kernel_dim": 3}, "conv1d.weight has shape"),
        ("qwen3-moe", {"num_experts_per_tok": 6}, "num_experts_per_tok must be"),
        ("qwen3-next", {"mlp_only_layers": "all"}, "mlp_only_layers"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no earlier layer"),
        ("gemma4", {"per_layer_config": {"1": 4}}, "per_layer_config"),
        ("phi4-mini", {"rope_parameters": {"rope_type": "longrope", "long_factor": [1]}}, "long_factor"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_a_wrong_config_is_refused_by_name(variant, change, cause, made, tmp_path):
    folder = shutil.copytree(made(variant)[0], tmp_path / "copy")
    edit_config(folder, **change)
    with pytest.raises(InputError, match=cause):
        Engine.load(folder, backend="native")
