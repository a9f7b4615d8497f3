"""A new head's shape and first weights.

With minutes to train in, the start matters: whatever least squares can find is not left to gradients.
"""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from foredraft.errors import InputError
from foredraft.models.eagle3_config import FORMAT_VERSION, Eagle3Config, default_captures, read_eagle3_config
from foredraft.models.llama import Tables
from foredraft.models.llama_config import LlamaConfig
from foredraft.training.shards import TRAINED_LENGTH, Corpus
from foredraft.training.student import VOCABULARY, WHITENING, output_layer

Start = dict[str, torch.Tensor]

_COVERAGE = 0.97  # of the corpus's tokens, by the draft vocabulary
_VOCABULARY_SIZES = range(4096, 32001, 256)
_HEAD_DIM = 64
_SAMPLE_BATCHES = 64  # of 512 rows, for the least squares
_LAYER = "layers.0"

# Tuned by held-out acceptance on SmolLM2-135M.
_STREAM_SIZE = 2.5  # the RMS of the residual stream, beside which a gradient step should be small
_SELF_FOCUS, _MATCH_FOCUS = 1.6, 2.0  # the RMS of the queries and keys of the two kinds of attention head
_COPY_WEIGHT = 1.2


def captures_for(target: LlamaConfig) -> tuple[int, ...]:
    if target.layers < 2:
        raise InputError("a head reads three of its model's states, so the model needs two layers or more")
    return default_captures(target.layers) if target.layers >= 7 else (0, target.layers // 2, target.layers)


def choose_vocabulary(counts: NDArray[np.int64]) -> torch.Tensor:
    order = np.argsort(-counts, kind="stable")  # among the unseen, low ids are the commoner tokens
    needed = np.searchsorted(np.cumsum(counts[order]), _COVERAGE * counts.sum())
    size = next((size for size in _VOCABULARY_SIZES if size >= needed), _VOCABULARY_SIZES[-1])
    return torch.from_numpy(np.sort(order[:size]))


def new_config(target: LlamaConfig, draft_vocab_size: int) -> Eagle3Config:
    heads = max(target.hidden_size // _HEAD_DIM, 1)
    values = {
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": 2 * target.hidden_size,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": min(_HEAD_DIM, target.hidden_size // 4 * 4),
        "hidden_act": "silu",
        "max_position_embeddings": target.context_length,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e8,  # leaves half of each head unturned, to match tokens at any distance
        "tie_word_embeddings": False,
        "draft_vocab_size": draft_vocab_size,
        "eagle_aux_hidden_state_layer_ids": list(captures_for(target)),
        "foredraft": {"format_version": FORMAT_VERSION, "trained_length": TRAINED_LENGTH},
    }
    return read_eagle3_config(values, "the new head", target)


@dataclass(frozen=True)
class Sample:
    """Some of the corpus's rows."""

    captured: torch.Tensor
    final: torch.Tensor
    embedded: torch.Tensor  # token i + 1, at unit RMS
    earlier: torch.Tensor  # token i, likewise

    @classmethod
    def of(cls, corpus: Corpus, tables: Tables) -> "Sample":
        batches = list(islice(corpus.batches(512), _SAMPLE_BATCHES))
        captured, final, tokens = (
            torch.cat([getattr(batch, name).cpu() for batch in batches])
            for name in ("captured", "final", "tokens")
        )
        embedded = torch.from_numpy(tables.embedding.mapped()[tokens.numpy()].astype(np.float32))
        embedded = functional.rms_norm(embedded, embedded.shape[1:])
        sizes = captured.square().sum(1)
        usual = sizes < 25 * sizes.median()  # an attention sink's states would swamp all the others
        return cls(captured[usual], final[usual], embedded[usual], embedded.roll(1, 0)[usual])


def random_start(config: Eagle3Config, sample: Sample, tables: Tables, vocabulary: torch.Tensor) -> Start:
    """Only the output layer knows anything: it is the target's."""
    decoder, captured = config.decoder, sample.captured.shape[1]
    hidden, inner, attended = decoder.hidden_size, decoder.intermediate_size, decoder.heads * decoder.head_dim
    shapes = {
        "fc": (hidden, captured),
        **{f"{_LAYER}.self_attn.{part}_proj": (attended, 2 * hidden) for part in "qkv"},
        f"{_LAYER}.self_attn.o_proj": (hidden, attended),
        **{f"{_LAYER}.mlp.{part}_proj": (inner, hidden) for part in ("gate", "up")},
        f"{_LAYER}.mlp.down_proj": (hidden, inner),
    }
    norms = [
        "norm",
        *(f"{_LAYER}.{name}" for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")),
    ]
    spread = sample.captured.square().mean(0).sqrt() + 1e-12
    return {
        **{f"{name}.weight": torch.randn(shape) * 0.5 / shape[1] ** 0.5 for name, shape in shapes.items()},
        **{f"{name}.weight": torch.ones(hidden) for name in norms},
        "lm_head.weight": output_layer(tables, vocabulary),
        WHITENING: _decorrelating(sample.captured / spread, 0.3) / spread,
        VOCABULARY: vocabulary,
    }


def fitted_start(config: Eagle3Config, sample: Sample, start: Start, copying: bool = True) -> Start:
    """Makes the head the best linear guess at the target's next state, and able to copy from its text.

    The newest token reaches the residual stream only through attention, so two thirds of the heads
    attend to their own row and pass its embedding on. The rest look for a row that followed the same
    token, and pass on what came then.
    """
    hidden, heads, width = config.decoder.hidden_size, config.decoder.heads, config.decoder.head_dim
    own = (heads - heads // 3) * width
    start = {name: tensor.clone() for name, tensor in start.items()}
    q, k, v, o = (start[f"{_LAYER}.self_attn.{part}_proj.weight"] for part in "qkvo")
    start[f"{_LAYER}.mlp.down_proj.weight"] *= 0.1
    o *= 0.1

    # The stream runs in a basis where no direction dominates, and the output layer turns it back.
    to_stream = _decorrelating(sample.final, 0.05)
    to_stream *= _STREAM_SIZE / _rms(sample.final @ to_stream)
    output = start["lm_head.weight"] = start["lm_head.weight"] @ torch.linalg.inv(to_stream)
    wanted, captured = sample.final @ to_stream, sample.captured @ start[WHITENING].T
    spreads, axes = torch.linalg.eigh(_moments(sample.embedded))
    components = (axes / (spreads + 0.1).sqrt()).T.flip(0)  # of the embeddings, the largest first

    inputs = torch.cat([captured, sample.embedded @ components[:own].T], 1)
    fit = _least_squares(inputs, wanted)
    fc, o[:, :own] = torch.split(fit, [captured.shape[1], own], 1)
    fc = start["fc.weight"] = fc.contiguous()
    start["norm.weight"] *= _rms(inputs @ fit.T)
    q[:own] = k[:own] = _of_embedding(torch.randn(own, hidden) @ components * _SELF_FOCUS / hidden**0.5)
    v[:own] = _of_embedding(components[:own])
    if not copying or own == len(q):
        return start

    # fc writes a code for token i where the logits care least, and keys read it there.
    idle = torch.linalg.eigh(_moments(output - output.mean(0)))[1][:, :width]
    code = torch.randn(width, hidden) @ components / hidden**0.5
    fc += idle @ (_least_squares(captured, sample.earlier @ code.T) - idle.T @ fc)
    reading = idle.T * _rms(captured @ fc.T)  # undoes hidden_norm
    unturned = torch.arange(width) % (width // 2) >= width * 5 // 32  # by RoPE, over the trained length
    for head in range(own, len(q), width):
        mix = torch.linalg.qr(torch.randn(width, width))[0] * unturned[:, None] * _MATCH_FOCUS
        q[head : head + width] = _of_embedding(mix @ code)
        k[head : head + width] = functional.pad(mix @ reading, (hidden, 0))
    copied = components[: len(v) - own]
    v[own:] = _of_embedding(copied)
    o[:, own:] = _least_squares(sample.embedded[1:] @ copied.T, wanted[:-1]) * _COPY_WEIGHT
    return start


def _of_embedding(weight: torch.Tensor) -> torch.Tensor:
    """Attention reads the embedding and the state side by side; this ignores the state."""
    return functional.pad(weight, (0, weight.shape[1]))


def _rms(x: torch.Tensor) -> torch.Tensor:
    return x.square().mean().sqrt()


def _moments(x: torch.Tensor) -> torch.Tensor:
    return x.T @ x / len(x)


def _decorrelating(x: torch.Tensor, ridge: float) -> torch.Tensor:
    """A symmetric matrix that whitens in part. Whitening wholly would magnify noise."""
    spreads, axes = torch.linalg.eigh(_moments(x))
    matrix: torch.Tensor = axes * (spreads + ridge) ** -0.3 @ axes.T
    return matrix


def _least_squares(inputs: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
    """A ridge fit, [outputs, inputs]. The fewer the rows, the more it shrinks."""
    moments = _moments(inputs) + torch.eye(inputs.shape[1]) * (0.01 + inputs.shape[1] / len(inputs))
    return torch.cholesky_solve(inputs.T @ outputs / len(inputs), torch.linalg.cholesky(moments)).T
