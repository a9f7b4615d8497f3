"""How to get back, from a GGUF file, the config and the tensors that transformers has.

This is what all architectures share. Each family's file in `models/` has the rest, as a `GgufLayout`.
The facts come from llama.cpp's converter (`conversion/`) and loaders (`src/models/`).
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from foredraft.checkpoints.tensor import Tensor

if TYPE_CHECKING:  # it imports the gguf package, which is slow
    from foredraft.checkpoints.gguf.header import Header

Config = dict[str, Any]
Rewrite = Callable[[Tensor, Config], Iterable[Tensor]]
T = TypeVar("T")

# By GGUF's name, transformers'. A layer's names lack the layer's prefix. A key is a tensor's whole name,
# or its module's, which is followed by ".weight" or ".bias". A star stands for an expert's number.
_NAMES = {
    "token_embd": "embed_tokens", "output_norm": "norm", "output": "lm_head",
    "attn_norm": "input_layernorm", "attn_output": "self_attn.o_proj",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm", "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj", "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{x}_exps": f"mlp.experts.*.{x}_proj" for x in ("gate", "up", "gate_up", "down")},
}  # fmt: skip
_PARTS = re.compile(r"(?:blk\.(\d{1,6})\.)?(.*?)(\.weight|\.bias)?")
_MOST_EXPERTS = 4096


@dataclass(frozen=True)
class Keys:
    """A header's keys under its architecture's prefix."""

    header: "Header"
    architecture: str

    def get(self, key: str, kind: type[T]) -> T | None:
        return self.header.get(f"{self.architecture}.{key}", kind)

    def raw(self, key: str) -> Any:
        """Unchecked, for a value that may be one number or a list by layer."""
        return self.header.metadata.get(f"{self.architecture}.{key}")

    def count(self, key: str, default: int | None = None) -> int:
        value = default if (found := self.get(key, int)) is None else found
        if value is None or not 0 < value <= 1 << 24:
            raise self.header.damaged(f"{self.architecture}.{key} is {'missing' if value is None else value}")
        return value

    def vector(self, name: str) -> list[float] | None:
        """A setting that is stored as a tensor."""
        tensor = self.header.tensors.get(f"{name}.weight")
        if tensor and (tensor.dtype != "F32" or len(tensor.shape) != 1 or tensor.shape[0] > 4096):
            raise self.header.damaged(f"{tensor.name} is not a short vector of F32")
        return tensor.read().tolist() if tensor else None


@dataclass(frozen=True)
class GgufLayout:
    """How one GGUF architecture differs from the usual keys and names."""

    model_type: str
    config: Callable[[Keys, Config], Config] = lambda keys, common: {}  # replaces keys; None removes one
    names: Mapping[str, str] = field(default_factory=dict)
    rewrites: Sequence[Rewrite] = ()  # each takes a renamed tensor, and gives those that stand for it
    root: str = "model."  # before every name but the output layer's

    def name_of(self, stored: str) -> str:
        """An unknown tensor keeps its name, and the model then refuses it."""
        found, names = _PARTS.fullmatch(stored), {**_NAMES, **self.names}
        assert found
        layer, module, suffix = found.groups("")
        if not (name := names.get(module + suffix) or (module in names and names[module] + suffix)):
            return stored
        root = "" if module == "output" else self.root
        return f"{root}layers.{layer}.{name}" if layer else root + name

    def restore(self, stored: Iterable[Tensor], config: Config) -> list[Tensor]:
        tensors = [replace(tensor, name=self.name_of(tensor.name)) for tensor in stored]
        for rewrite in (_unstack_experts, *self.rewrites):
            tensors = [made for tensor in tensors for made in rewrite(tensor, config)]
        return tensors


def common_config(keys: Keys) -> Config:
    """The keys that every decoder has. The model's own file checks their values."""
    tensors, hidden_size = keys.header.tensors, keys.count("embedding_length")
    embedding = tensors.get("token_embd.weight")
    head_dim = keys.get("attention.key_length", int) or hidden_size // keys.count("attention.head_count")
    rotated = keys.get("rope.dimension_count", int) or head_dim
    return {
        "vocab_size": embedding.shape[0] if embedding else keys.get("vocab_size", int),
        "hidden_size": hidden_size,
        "intermediate_size": keys.raw("feed_forward_length"),
        "num_hidden_layers": keys.count("block_count"),
        "num_attention_heads": keys.raw("attention.head_count"),
        "num_key_value_heads": keys.raw("attention.head_count_kv") or keys.raw("attention.head_count"),
        "head_dim": head_dim,
        "max_position_embeddings": keys.count("context_length"),
        "rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "output.weight" not in tensors,
        "rope_theta": keys.get("rope.freq_base", float),
        "rope_scaling": _rope_scaling(keys),
        "partial_rotary_factor": rotated / head_dim if head_dim and rotated != head_dim else None,
        "num_experts": keys.get("expert_count", int) or None,
        "num_experts_per_tok": keys.get("expert_used_count", int) or None,
        "moe_intermediate_size": keys.get("expert_feed_forward_length", int) or None,
        "attn_logit_softcapping": keys.get("attn_logit_softcapping", float) or None,
        "final_logit_softcapping": keys.get("final_logit_softcapping", float) or None,
        "is_causal": False if keys.get("attention.causal", bool) is False else None,
    }


def _rope_scaling(keys: Keys) -> Config | None:
    if divisors := keys.vector("rope_freqs"):
        return {"rope_type": "divisors", "divisors": divisors}
    kind = keys.get("rope.scaling.type", str) or "linear"
    factor = keys.get("rope.scaling.factor", float) or keys.get("rope.scale_linear", float)
    if kind == "none" or (kind == "linear" and factor in (None, 1)):
        return None
    yarn = {
        "original_max_position_embeddings": keys.get("rope.scaling.original_context_length", int),
        "attention_factor": keys.get("rope.scaling.yarn_attn_factor", float),
        "beta_fast": keys.get("rope.scaling.yarn_beta_fast", float),
        "beta_slow": keys.get("rope.scaling.yarn_beta_slow", float),
    }
    return {"rope_type": kind, "factor": factor} | {k: v for k, v in yarn.items() if v and kind == "yarn"}


def undo_rope_interleaving(tensor: Tensor, config: Config) -> Iterable[Tensor]:
    """The converter puts the two rows of each RoPE pair of Q and K side by side. Whole rows move."""
    size = config["head_dim"]
    if ".q_proj." in tensor.name or ".k_proj." in tensor.name:  # noqa: SIM102
        if size > 0 and size % 2 == 0 and tensor.shape[0] % size == 0:  # the model refuses any other shape
            order = np.arange(tensor.shape[0]).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
            return [tensor.derive(lambda: tensor.mapped()[order])]
    return [tensor]


def undo_norm_shift(tensor: Tensor, config: Config) -> Iterable[Tensor]:
    """Where a norm scales by 1 + weight, the converter stores the sum."""
    if tensor.name.endswith("norm.weight"):
        return [tensor.derive(lambda: tensor.read().astype(np.float32) - 1, dtype="F32")]
    return [tensor]


def _unstack_experts(tensor: Tensor, config: Config) -> Iterable[Tensor]:
    name, shape = tensor.name, tensor.shape
    if ".*." in name and name.endswith(".bias"):  # transformers stacks these too
        return [replace(tensor, name=name.replace(".*.", ".").replace(".bias", "_bias"))]
    if ".*." not in name or len(shape) != 3 or shape[0] > _MOST_EXPERTS:
        return [tensor]
    names = [name.replace("*", str(expert)) for expert in range(shape[0])]
    if "gate_up" in name and shape[1] % 2 == 0:
        names = [each.replace("gate_up", half) for each in names for half in ("gate", "up")]
        tensor = replace(tensor, shape=(len(names), shape[1] // 2, shape[2]))
    return [tensor.part(index, each) for index, each in enumerate(names)]
