"""A new EAGLE-3 head: its shape, initial weights and files."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch.nn import functional

from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.checkpoints.weights import Weights
from foredraft.errors import InputError
from foredraft.export.layouts import Files, dense, speculators_files
from foredraft.models.family import EmbeddingAndHead, ModelConfig
from foredraft.models.heads.eagle3 import EMBEDDING, Eagle3
from foredraft.models.heads.eagle3_config import Eagle3Config, default_captures, read_eagle3_config
from foredraft.models.heads.head import FORMAT_VERSION, HeadModel
from foredraft.models.ops import Ops
from foredraft.training.shards import TRAINED_LENGTH
from foredraft.training.start import (
    OUTPUT,
    STREAM_SIZE,
    VOCABULARY,
    WHITENING,
    Sample,
    Start,
    as_saved,
    decorrelating,
    layer_settings,
    least_squares,
    moments,
    output_layer,
    random_layer,
    random_matrix,
    rms,
)
from foredraft.training.student import Student

_LAYER = "layers.0"

# Tuned by held-out acceptance on SmolLM2-135M.
_SELF_FOCUS, _MATCH_FOCUS = 1.6, 2.0  # the RMS of the queries and keys of the two kinds of attention head
_COPY_WEIGHT = 1.2


class Eagle3Design:
    title, tag = "An EAGLE-3 draft head", "eagle3"

    def __init__(self, config: Eagle3Config) -> None:
        self.config, self.decoder, self.captures = config, config.decoder, config.captures
        self.reads = f"the inputs of layers {', '.join(map(str, self.captures))}"

    @classmethod
    def of(cls, target: ModelConfig) -> "Eagle3Design":
        if target.layers < 2:
            raise InputError(
                "a head reads three of its model's states, so the model needs two layers or more"
            )
        captures = (
            default_captures(target.layers) if target.layers >= 7 else (0, target.layers // 2, target.layers)
        )
        values = layer_settings(target) | {
            "eagle_aux_hidden_state_layer_ids": list(captures),
            "foredraft": {"format_version": FORMAT_VERSION, "trained_length": TRAINED_LENGTH},
        }
        return cls(read_eagle3_config(values, "the new head", target))

    def start(self, sample: Sample, tables: EmbeddingAndHead, vocabulary: torch.Tensor) -> Start:
        return fitted_start(self.config, sample, random_start(self.config, sample, tables, vocabulary))

    def build(self, ops: Ops[torch.Tensor], weights: Weights) -> Sequence[HeadModel[torch.Tensor]]:
        return [Eagle3(replace(self.config, draft_vocab_size=weights.tensors[OUTPUT].shape[0]), ops, weights)]

    def files(self, student: Student, temperature: float, target: Checkpoint) -> Files:
        tensors, vocabulary = student.tensors(), student.vocabulary.cpu().numpy()
        tensors["fc.weight"] = tensors["fc.weight"] @ tensors.pop(WHITENING)
        tensors["norm.weight"] = tensors["norm.weight"] * temperature
        arrays = as_saved(tensors) | {EMBEDDING: dense(student.embedding)}
        config = replace(self.config, draft_vocab_size=len(vocabulary))
        return speculators_files(config, arrays, vocabulary, target)


def random_start(
    config: Eagle3Config, sample: Sample, tables: EmbeddingAndHead, vocabulary: torch.Tensor
) -> Start:
    """Random initial weights, except for the output layer, which is copied from the target."""
    hidden, spread = config.decoder.hidden_size, sample.captured.square().mean(0).sqrt() + 1e-12
    return {
        "fc.weight": random_matrix(hidden, len(spread)),
        **random_layer(config.decoder, _LAYER, streams=2),
        **{f"{name}.weight": torch.ones(hidden) for name in ("norm", f"{_LAYER}.hidden_norm")},
        OUTPUT: output_layer(tables, vocabulary),
        WHITENING: decorrelating(sample.captured / spread, 0.3) / spread,
        VOCABULARY: vocabulary,
    }


def fitted_start(config: Eagle3Config, sample: Sample, start: Start, copying: bool = True) -> Start:
    """Makes the head the best linear guess at the target's next state, and able to copy from its text.

    The newest token reaches the residual stream only through attention, so two thirds of the heads
    attend to their own row and pass its embedding on. The rest look for a row that followed the same
    token, and pass on what came then.
    """
    (spec,) = config.decoder.attention
    hidden, heads, width = config.decoder.hidden_size, spec.heads, spec.head_dim
    own = (heads - heads // 3) * width
    start = {name: tensor.clone() for name, tensor in start.items()}
    q, k, v, o = (start[f"{_LAYER}.self_attn.{part}_proj.weight"] for part in "qkvo")
    start[f"{_LAYER}.mlp.down_proj.weight"] *= 0.1
    o *= 0.1

    # The stream runs in a basis where no direction dominates, and the output layer maps it back.
    to_stream = decorrelating(sample.final, 0.05)
    to_stream *= STREAM_SIZE / rms(sample.final @ to_stream)
    output = start[OUTPUT] = start[OUTPUT] @ torch.linalg.inv(to_stream)
    wanted, captured = sample.final @ to_stream, sample.captured @ start[WHITENING].T
    spreads, axes = torch.linalg.eigh(moments(sample.embedded))
    components = (axes / (spreads + 0.1).sqrt()).T.flip(0)  # of the embeddings, the largest first

    inputs = torch.cat([captured, sample.embedded @ components[:own].T], 1)
    fit = least_squares(inputs, wanted)
    fc, o[:, :own] = torch.split(fit, [captured.shape[1], own], 1)
    fc = start["fc.weight"] = fc.contiguous()
    start["norm.weight"] *= rms(inputs @ fit.T)
    q[:own] = k[:own] = _of_embedding(torch.randn(own, hidden) @ components * _SELF_FOCUS / hidden**0.5)
    v[:own] = _of_embedding(components[:own])
    if not copying or own == len(q):
        return start

    # fc writes a code for token i where the logits care least, and keys read it there.
    idle = torch.linalg.eigh(moments(output - output.mean(0)))[1][:, :width]
    code = torch.randn(width, hidden) @ components / hidden**0.5
    fc += idle @ (least_squares(captured, sample.earlier @ code.T) - idle.T @ fc)
    reading = idle.T * rms(captured @ fc.T)  # undoes hidden_norm
    # The dimensions that RoPE barely rotates.
    unturned = torch.arange(width) % (width // 2) >= width * 5 // 32
    for head in range(own, len(q), width):
        mix = torch.linalg.qr(torch.randn(width, width))[0] * unturned[:, None] * _MATCH_FOCUS
        q[head : head + width] = _of_embedding(mix @ code)
        k[head : head + width] = functional.pad(mix @ reading, (hidden, 0))
    copied = components[: len(v) - own]
    v[own:] = _of_embedding(copied)
    o[:, own:] = least_squares(sample.embedded[1:] @ copied.T, wanted[:-1]) * _COPY_WEIGHT
    return start


def _of_embedding(weight: torch.Tensor) -> torch.Tensor:
    """Pads a weight with zeros, so that it takes the embedding and ignores the state beside it."""
    return functional.pad(weight, (0, weight.shape[1]))
