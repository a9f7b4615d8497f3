"""Draft heads' GGUF architectures. MTP layers keep their model's, so each family's file reads those."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from foredraft.checkpoints.gguf.layout import Config, GgufLayout, Keys, undo_rope_interleaving
from foredraft.checkpoints.tensor import Tensor
from foredraft.models import gemma4


def _vocabulary(keys: Keys, common: Config) -> Config:
    """A head that borrows its target's embeddings still carries the target's tokenizer."""
    header = keys.header
    size = common["vocab_size"] or len(header.items("tokenizer.ggml.tokens", str))
    offsets = header.tensors.get("d2t")
    return {"vocab_size": size, "draft_vocab_size": offsets.shape[0] if offsets else size}


def _eagle3(keys: Keys, common: Config) -> Config:
    header = keys.header
    ours = {key: header.get(f"foredraft.{key}", int) for key in ("format_version", "trained_length")}
    return _vocabulary(keys, common) | {
        "eagle_aux_hidden_state_layer_ids": keys.get("target_layers", list),
        "eagle_config": {},  # as in ModelOpt's heads, a missing output layer is the target's
        "target_hidden_size": keys.get("target_hidden_size", int),
        "norm_before_residual": keys.get("norm_before_residual", bool),
        "norm_before_fc": keys.get("norm_before_fc", bool),
        "foredraft": ours,
    }


def _ids_to_offsets(tensor: Tensor, config: Config) -> Iterable[Tensor]:
    if tensor.name == "d2t" and len(tensor.shape) == 1:
        return [tensor.derive(lambda: tensor.read() - np.arange(tensor.shape[0]))]
    return [tensor]


def _dflash(keys: Keys, common: Config) -> Config:
    """DSpark has the same architecture, and is known by its tensors."""
    header, tensors = keys.header, keys.header.tensors
    markov, confidence = tensors.get("markov_w1.weight"), tensors.get("conf_proj.weight")
    slides = header.items(f"{keys.architecture}.attention.sliding_window_pattern", bool)
    return _vocabulary(keys, common) | {
        "architectures": ["DSparkDraftModel" if markov else "DFlashDraftModel"],
        "aux_hidden_state_layer_ids": keys.get("target_layers", list),
        "block_size": keys.count("block_size", 16),
        "mask_token_id": header.get("tokenizer.ggml.mask_token_id", int),
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "layer_types": [f"{'sliding' if sliding else 'full'}_attention" for sliding in slides] or None,
        "sliding_window": keys.get("attention.sliding_window", int),
        "markov_rank": markov.shape[-1] if markov else None,
        "confidence_head_with_markov": bool(confidence and confidence.shape[-1] > common["hidden_size"]),
    }


def _confidence_as_matrix(tensor: Tensor, config: Config) -> Iterable[Tensor]:
    is_vector = tensor.name == "confidence_head.proj.weight" and len(tensor.shape) == 1
    return [replace(tensor, shape=(1, *tensor.shape)) if is_vector else tensor]


def _assistant(keys: Keys, common: Config) -> Config:
    text = common | gemma4.GGUF.config(keys, common)
    return {"text_config": text, "backbone_hidden_size": keys.count("embedding_length_out")}


def _name_projections(tensor: Tensor, config: Config) -> Iterable[Tensor]:
    """The converter now leaves out the vocabulary's clusters, and llama.cpp never reads an older file's."""
    name = tensor.name
    return [] if name.startswith("masked_embd_") else [replace(tensor, name=name.removeprefix("nextn."))]


_EAGLE3_NAMES = {"attn_norm_2": "hidden_norm", "enc.output_norm": "input_norm"}
_DFLASH_NAMES = {
    "enc.output_norm": "hidden_norm", "conf_proj": "confidence_head.proj",
    "markov_w1": "markov_head.markov_w1", "markov_w2": "markov_head.markov_w2",
}  # fmt: skip
EAGLE3 = GgufLayout("llama", _eagle3, _EAGLE3_NAMES, [undo_rope_interleaving, _ids_to_offsets], root="")

HEAD_LAYOUTS = {
    "eagle3": EAGLE3,
    "dflash": GgufLayout("qwen3", _dflash, _DFLASH_NAMES, [_ids_to_offsets, _confidence_as_matrix], root=""),
    "gemma4-assistant": GgufLayout("gemma4_assistant", _assistant, gemma4.GGUF.names, [_name_projections]),
}
