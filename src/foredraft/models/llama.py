"""The Llama-style decoder, which is also Mistral, Qwen2, Qwen3 and SmolLM2."""

from collections.abc import Sequence
from typing import Generic

from foredraft.checkpoints.weights import Tensor, Weights
from foredraft.models.llama_config import LlamaConfig
from foredraft.models.ops import Attention, Linear, Ops, Value


class DecoderLayer(Generic[Value]):
    def __init__(
        self,
        config: LlamaConfig,
        ops: Ops[Value],
        weights: Weights,
        prefix: str,
        index: int,
        streams: int = 1,
    ) -> None:
        """Its attention reads `streams` vectors of the hidden size, side by side."""
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim

        def linear(module: str, inputs: int, bias: bool, **outputs: int) -> Linear[Value]:
            # The attention sink's huge activations arise in an early down projection and cancel in the
            # last layer. On SmolLM2-360M, sparing those lowers q4's KL by a third for 4% more bytes.
            sensitive = index == config.layers - 1 or (index < 4 and "down_proj" in outputs)
            widths = {f"{prefix}.{module}.{name}": width for name, width in outputs.items()}
            return ops.linear(
                [weights.take(f"{name}.weight", width, inputs) for name, width in widths.items()],
                [weights.take(f"{name}.bias", width) for name, width in widths.items() if bias],
                sensitive=sensitive,
            )

        norm_widths = {"input_layernorm": hidden, "post_attention_layernorm": hidden}
        if config.qk_norm:
            norm_widths |= {"self_attn.q_norm": config.head_dim, "self_attn.k_norm": config.head_dim}
        self.input_norm, self._mlp_norm, *self._head_norms = (
            ops.rms_norm(weights.take(f"{prefix}.{name}.weight", width), config.epsilon)
            for name, width in norm_widths.items()
        )
        self._qkv = linear(
            "self_attn", streams * hidden, config.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys
        )
        self._output = linear("self_attn", queries, config.output_bias, o_proj=hidden)
        self._gate_up = linear("mlp", hidden, config.mlp_bias, gate_proj=inner, up_proj=inner)
        self._down = linear("mlp", inner, config.mlp_bias, down_proj=hidden)
        self._ops, self._index = ops, index
        self._qkv_widths, self._mlp_widths = (queries, keys, keys), (inner, inner)

    def __call__(self, x: Value, attention: Attention[Value]) -> Value:
        return self.update(x, self.input_norm(x), attention)

    def update(self, x: Value, normed: Value, attention: Attention[Value]) -> Value:
        """Adds attention over `normed` to `x`, and then the MLP."""
        x = self._output(attention(self._index, *self.project(normed)), residual=x)
        gate, up = self._ops.split(self._gate_up(self._mlp_norm(x)), self._mlp_widths)
        return self._down(self._ops.swiglu(gate, up), residual=x)

    def project(self, normed: Value) -> tuple[Value, Value, Value]:
        queries, keys, values = self._ops.split(self._qkv(normed), self._qkv_widths)
        if self._head_norms:
            query_norm, key_norm = self._head_norms
            queries, keys = query_norm(queries), key_norm(keys)
        return queries, keys, values


class Tables:
    """The tensors at a model's two ends, which draft heads borrow or start from."""

    def __init__(self, config: LlamaConfig, weights: Weights) -> None:
        shape = (config.vocab_size, config.hidden_size)
        names = ["model.embed_tokens.weight", "lm_head.weight"]
        if config.tied_embeddings:  # either may stand for both; where both are stored, both are used
            names = [name for name in names if name in weights] or names
        self.embedding: Tensor = weights.take(names[0], *shape)
        self.output: Tensor = weights.take(names[-1], *shape)
        self.norm: Tensor = weights.take("model.norm.weight", config.hidden_size)


class Llama(Generic[Value]):
    def __init__(self, config: LlamaConfig, ops: Ops[Value], weights: Weights) -> None:
        self.tables = Tables(config, weights)
        self.output = ops.linear([self.tables.output], sensitive=True)
        self._layers = [
            DecoderLayer(config, ops, weights, f"model.layers.{index}", index)
            for index in range(config.layers)
        ]
        self.norm = ops.rms_norm(self.tables.norm, config.epsilon)
        weights.refuse_unused(harmless_suffixes=("rotary_emb.inv_freq",))

    def hidden(
        self, embeddings: Value, attention: Attention[Value], captures: Sequence[int] = ()
    ) -> tuple[Value, list[Value]]:
        """The last layer's output, and the states in `captures`, numbered as `Shape` says."""
        x, inputs = embeddings, {}
        for index, layer in enumerate(self._layers):
            if index in captures:
                inputs[index] = x
            x = layer(x, attention)
        inputs[len(self._layers)] = x
        if len(self._layers) + 1 in captures:
            inputs[len(self._layers) + 1] = self.norm(x)
        return x, [inputs[index] for index in captures]
