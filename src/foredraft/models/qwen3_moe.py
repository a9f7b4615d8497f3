"""Qwen3-MoE: Qwen3's attention, with mixtures of experts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from foredraft.checkpoints.gguf.layout import Config, GgufLayout, Keys
from foredraft.checkpoints.weights import Weights
from foredraft.models.family import AttentionSpec, Decoder, Family, KnownHead, ModelConfig
from foredraft.models.layers import GatedMlp, Modules, PreNormLayer, SelfAttention
from foredraft.models.mixture import SparseMlp, read_mixture, sparse_layers
from foredraft.models.ops import MixtureSpec, Ops, Value
from foredraft.models.rope import read_rope
from foredraft.models.settings import Settings


@dataclass(frozen=True)
class Qwen3MoeConfig(ModelConfig):
    attention_bias: bool
    mixture: MixtureSpec
    sparse: tuple[bool, ...]  # by layer

    def build(self, ops: Ops[Value], weights: Weights) -> Decoder[Value]:
        layers = [self._layer(ops, weights, index) for index in range(self.layers)]
        return Decoder(self, ops, weights, layers)

    def _layer(self, ops: Ops[Value], weights: Weights, index: int) -> PreNormLayer[Value]:
        modules = Modules(self, ops, weights, f"model.layers.{index}", index)
        width, bias = self.hidden_size, self.attention_bias
        attention = SelfAttention(
            modules, self.attention[index], width, width, qkv_bias=bias, output_bias=bias, qk_norm=True
        )
        mlp = (
            SparseMlp(modules, ops, width, self.mixture)
            if self.sparse[index]
            else GatedMlp(modules, width, self.intermediate_size, ops.swiglu, bias=False)
        )
        return PreNormLayer(modules, width, attention, mlp)


def read_qwen3_moe_config(values: Mapping[str, Any], name: str) -> Qwen3MoeConfig:
    config = Settings.of({"num_experts": values.get("num_local_experts"), **values}, name)
    config.expect_class("Qwen3MoeForCausalLM")
    config.expect("hidden_act", "silu", "swish")
    config.expect("use_sliding_window", False)
    config.expect("layer_types")
    config.ignore("model_type", "max_window_layers", "num_local_experts", "sliding_window")

    heads, kv_heads, head_dim = config.heads(None)
    rope = read_rope(config, head_dim, config.count("max_position_embeddings", 32768))
    layers, renormalise = config.count("num_hidden_layers", most=4096), config.flag("norm_topk_prob")
    keys = "num_experts", "num_experts_per_tok", "moe_intermediate_size"
    result = Qwen3MoeConfig(
        **config.sizes(intermediate_size=6144),
        attention=(AttentionSpec(heads, kv_heads, head_dim, rope, rope.context_length, head_dim**-0.5),)
        * layers,
        context_length=rope.context_length,
        attention_bias=config.flag("attention_bias"),
        mixture=read_mixture(config, *keys, renormalise=renormalise),
        sparse=sparse_layers(config, layers),
    )
    config.warn_of_unread("Qwen3-MoE")
    return result


def _gguf_config(keys: Keys, common: Config) -> Config:
    """Only Ollama's files say whether the experts' weights are normalised. llama.cpp always does it."""
    return {"norm_topk_prob": keys.get("norm_top_k_prob", bool) is not False}


QWEN3_MOE = Family(
    ["qwen3_moe"],
    read_qwen3_moe_config,
    gguf={"qwen3moe": GgufLayout("qwen3_moe", _gguf_config, tokenizer={"pre": "qwen2"})},
    chat_template="qwen3",
    heads=[KnownHead(2048, 48, "RedHatAI/Qwen3-30B-A3B-speculator.dflash", "Qwen3-30B-A3B")],
)
