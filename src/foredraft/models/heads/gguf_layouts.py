"""Draft heads' GGUF architectures. A head's names have no "model." before them."""

from collections.abc import Iterable

import numpy as np

from foredraft.checkpoints.gguf.layout import Config, GgufLayout, Keys, undo_rope_interleaving
from foredraft.checkpoints.tensor import Tensor


def _eagle3(keys: Keys, common: Config) -> Config:
    header = keys.header
    vocab_size = common["vocab_size"] or len(header.items("tokenizer.ggml.tokens", str))
    ours = {key: header.get(f"foredraft.{key}", int) for key in ("format_version", "trained_length")}
    return {
        "vocab_size": vocab_size,
        "draft_vocab_size": header.tensors["d2t"].shape[0] if "d2t" in header.tensors else vocab_size,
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


_EAGLE3_NAMES = {"attn_norm_2": "hidden_norm", "enc.output_norm": "input_norm"}
EAGLE3 = GgufLayout("llama", _eagle3, _EAGLE3_NAMES, [undo_rope_interleaving, _ids_to_offsets], root="")

HEAD_LAYOUTS = {"eagle3": EAGLE3}
