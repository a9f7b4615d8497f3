"""SmolLM3: Llama's layers, some of them without RoPE."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foredraft.checkpoints.gguf.layout import GgufLayout, undo_rope_interleaving
from foredraft.errors import InputError
from foredraft.models.family import Family
from foredraft.models.llama import LlamaConfig, read_llama_config
from foredraft.models.settings import Settings

_DEFAULTS = {
    "max_position_embeddings": 32768, "num_key_value_heads": 4, "rope_theta": 2e6,
    "tie_word_embeddings": True,
}  # fmt: skip


def read_smollm3_config(values: Mapping[str, Any], name: str) -> LlamaConfig:
    config = Settings.of({**_DEFAULTS, **values}, name)
    config.expect_class("SmolLM3ForCausalLM")
    config.expect("use_sliding_window", False)
    config.ignore("sliding_window")
    layers, interval = config.layers(), config.count("no_rope_layer_interval", 4)
    if any(config.sliding_layers([False] * layers)):
        raise InputError(f"{config.source}: sliding_attention is not implemented for SmolLM3")
    rotates = config.get("no_rope_layers", [(layer + 1) % interval for layer in range(layers)])  # 0 is none
    if not isinstance(rotates, list) or len(rotates) < layers:
        raise InputError(f"{config.source}: no_rope_layers must list {layers} layers")

    rest = {key: config.values[key] for key in config.unread}
    llama = read_llama_config({**rest, "model_type": "llama", "num_hidden_layers": layers}, name)
    usual = llama.attention[0]
    without = replace(usual, rope=replace(usual.rope, frequencies=()))
    return replace(llama, attention=tuple(usual if rotate else without for rotate in rotates[:layers]))


SMOLLM3 = Family(
    ["smollm3"],
    read_smollm3_config,
    gguf={"smollm3": GgufLayout("smollm3", rewrites=[undo_rope_interleaving])},
    chat_template="smollm3",
)
