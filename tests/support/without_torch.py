"""Where PyTorch is not installed, as under Wine or in a wheel's test, the tests that need it skip."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from foredraft.errors import InputError, has_modules

HAS_TORCH = has_modules("torch")
# What only the full test environment has. pexpect needs a POSIX terminal.
_OPTIONAL = "torch|transformers|onnx|onnxruntime|MNN|matplotlib|pexpect|playwright|schemathesis|ray"
_LACKING = "|".join(name for name in _OPTIONAL.split("|") if not HAS_TORCH and not has_modules(name))


def lacking_module(error):
    """The optional module whose absence caused this error, here or in a command that the test ran."""
    if not _LACKING or not isinstance(error, ImportError | InputError | AssertionError):
        return None
    found = re.search(rf"(?:No module named '|needs )({_LACKING})\b", str(error))
    return found and found[1]


class NoReference:
    """Stands where transformers' copy of a model would."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        pytest.skip("needs transformers")


def write_llama(folder, config, seed):
    """The weights and config.json of a random model, spread as `randomise` spreads them."""
    hidden, inner, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config["head_dim"] * config[f"num_{kind}_heads"] for kind in ("attention", "key_value"))
    layer = {
        "input_layernorm": [hidden], "post_attention_layernorm": [hidden],
        "self_attn.q_proj": [queries, hidden], "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden], "self_attn.o_proj": [hidden, queries],
        "mlp.gate_proj": [inner, hidden], "mlp.up_proj": [inner, hidden], "mlp.down_proj": [hidden, inner],
    }  # fmt: skip
    shapes = {"model.embed_tokens": [vocab, hidden], "model.norm": [hidden]}
    shapes |= {} if config.get("tie_word_embeddings") else {"lm_head": [vocab, hidden]}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    random, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes.items():
        values = random.normal(0, 1.3 / shape[1] ** 0.5, shape) if shape[1:] else random.normal(1, 0.3, shape)
        tensors[f"{name}.weight"] = values.astype(ml_dtypes.bfloat16)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    usual = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_act": "silu"}
    usual |= {"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "dtype": "bfloat16"}
    (folder / "config.json").write_text(json.dumps(usual | config))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": config["eos_token_id"]}))
    return tensors
