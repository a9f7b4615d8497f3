"""Heads against the speculators package's EAGLE-3 model. scripts/test-speculators runs this."""

import json

import numpy as np
import pytest
import torch
from heads import DIALECTS, TARGET_WIDTH, random_tensors, save_head
from safetensors.torch import load_file

from foredraft import Engine
from foredraft.decoding.protocols import Rows
from foredraft.export.export import export_head
from foredraft.training.job import Job, Silent
from foredraft.training.train import train

speculators = pytest.importorskip("speculators")

FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
ROWS, STEPS = 9, 4
TOKENS = [5 + 17 * index for index in range(ROWS + STEPS)]
CAPTURED = torch.randn(len(TOKENS), 3 * TARGET_WIDTH, generator=torch.Generator().manual_seed(1))


def our_logits(model, head):
    """After ROWS verified rows, and after each of the next draft steps."""
    native = Engine.load(model, head, draft_weights="bf16").drafters[-1].model
    sequence, states, logits = native.open([]), list(native.fuse(CAPTURED[:ROWS].numpy())), []
    native.reserve(sequence, len(TOKENS))
    for _ in range(STEPS):
        count = len(states)
        tokens = TOKENS[sequence.length :][:count]
        scores = native.extend([Rows(sequence, tokens, range(-1, count - 1), [count - 1], states)])
        logits.append(scores.logits(0)[native.vocabulary])
        states = list(native.next_states()[-1:])
        native.keep(sequence, range(count))
    return np.stack(logits)


@torch.no_grad()
@torch.compiler.set_stance("force_eager")
def their_logits(folder):
    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    model, logits = speculators.SpeculatorModel.from_pretrained(folder, config=config).float(), []
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output[0, ROWS - 1]))
    tokens = torch.tensor([TOKENS])
    model(CAPTURED[None], tokens, torch.zeros_like(tokens), ttt_steps=STEPS)
    return torch.stack(logits).numpy()


def for_speculators(folder, model, tensors, decoder=None, **flags):
    embedding = load_file(model / "model.safetensors")["model.embed_tokens.weight"]
    tensors = tensors | {"embed_tokens.weight": embedding}
    proposal = {"proposal_type": "greedy"}
    verifier = {"name_or_path": str(model), "architectures": ["LlamaForCausalLM"]}
    about = {
        "algorithm": "eagle3",
        "proposal_methods": [proposal],
        "default_proposal_method": "greedy",
        "verifier": verifier,
    }
    return save_head(
        folder,
        tensors,
        "speculators",
        [2, 4, 5],
        decoder,
        speculators_config=about,
        **dict.fromkeys(FLAGS, False) | flags,
    )


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    "named", [(), *((flag,) for flag in FLAGS), ("norm_before_residual", "norm_before_fc", "norm_output")]
)
def test_logits_match_over_several_draft_steps(deep, tmp_path, dialect, named):
    flags = dict.fromkeys(named, True)
    tensors = random_tensors(**flags)
    ours = our_logits(deep[0], save_head(tmp_path / "ours", tensors, dialect, **flags))
    if dialect in ("safeailab", "specforge"):
        flags.pop("norm_output", None)  # there it means the norm before lm_head, which speculators always has
    np.testing.assert_allclose(
        ours, their_logits(for_speculators(tmp_path / "theirs", deep[0], tensors, **flags)), atol=0.02
    )


def test_several_layers_with_query_and_key_norms(deep, tmp_path):
    tensors = random_tensors()
    for name, tensor in list(tensors.items()):
        if name.startswith("layers.0") and "hidden_norm" not in name:
            narrow = name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
            tensors[name.replace(".0.", ".1.")] = (tensor[:, :TARGET_WIDTH] if narrow else tensor).flip(0)
    for name in (f"layers.{layer}.self_attn.{part}_norm.weight" for layer in "01" for part in "qk"):
        tensors[name] = (1 + 0.3 * torch.randn(16)).bfloat16()
    head = for_speculators(tmp_path, deep[0], tensors, {"model_type": "qwen3", "num_hidden_layers": 2})
    np.testing.assert_allclose(our_logits(deep[0], head), their_logits(head), atol=0.02)


def test_speculators_loads_a_trained_head_and_an_exported_one(deep, tmp_path):
    (tmp_path / "data.json").write_text(json.dumps([f"Question {index}" for index in range(8)]))
    train(Job(str(deep[0]), tmp_path / "trained", tmp_path / "data.json", epochs=1), Silent())
    export_head(
        save_head(tmp_path / "head", random_tensors(), "safeailab"),
        deep[0],
        "speculators",
        tmp_path / "exported",
    )
    for head in (tmp_path / "trained", tmp_path / "exported"):
        np.testing.assert_allclose(our_logits(deep[0], head), their_logits(head), atol=0.05)
