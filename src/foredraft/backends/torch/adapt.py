"""Finds the fastest way to run a model that gives its own forward pass's logits, rollbacks included."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from foredraft.backends.torch.chain_target import BySequence, HybridTarget, OneAtATime
from foredraft.backends.torch.packing import IMPLEMENTATION, can_pack, delta_layers
from foredraft.backends.torch.pretrained import failing_as
from foredraft.backends.torch.target import TorchTarget
from foredraft.decoding.protocols import Rows
from foredraft.errors import InputError

_TOKENS = (11, 47, 23, 5, 31, 17, 41)
# As a share of the logits' spread. A wrong mask, position or rollback gives about 1.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.1, torch.bfloat16: 0.25}


@dataclass(frozen=True)
class Adapted:
    model: Any
    kind: type[TorchTarget]
    kv_bytes: int  # for each token

    def captured_bytes(self, captures: Sequence[int]) -> int:
        """For each token. A trial pass also shows whether a head can read these states."""
        if not captures:
            return 0
        with failing_as("a head cannot read this model's states"):
            trial = self.kind(self.model, 32, captures)
            trial.reserve(sequence := trial.open([]), 1)
            trial.extend([Rows.chain(sequence, [0], [0])])
        return trial.cache.states(np.zeros(1, np.int64)).nbytes


def adapt(model: Any, name: str) -> Adapted:
    config = model.config.get_text_config(decoder=True)
    tokens = [token % config.vocab_size for token in _TOKENS]
    with failing_as(f"transformers cannot run {name}"), torch.inference_mode():
        logits = model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits
    expected = logits[0].float().cpu().numpy()
    if not np.isfinite(expected).all():
        raise InputError(f"{name}'s logits are not finite; use wider weights, or download it again")

    problem = f"drafts cannot be rolled back in {name}, a {config.model_type} model"
    why = "its layers or its RoPE do not suit paged attention"
    if can_pack(model):
        kind, undo = HybridTarget if delta_layers(model) else TorchTarget, _pack(model)
        try:
            with failing_as("paged attention failed"):
                if _agrees(trial := kind(model, 32), tokens, expected):
                    return Adapted(model, kind, trial.cache.bytes_per_token)
            why = "paged attention gives other logits than the model's own"
        except InputError as error:
            why = str(error)
        undo()
    with failing_as(problem):
        if not _agrees(OneAtATime(model, 32), tokens, expected):
            raise InputError(f"{problem}, and {why}")
    warnings.warn(f"{name} runs one request a pass, and verifies chains but not trees: {why}", stacklevel=5)
    return Adapted(
        model, OneAtATime, 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize
    )


def _pack(model: Any) -> Callable[[], None]:
    """Returns what undoes it."""
    config, layers = model.get_decoder().config, delta_layers(model)

    def install(attention: str, replacements: Mapping[str, torch.nn.Module]) -> None:
        config._attn_implementation = attention
        for name, layer in replacements.items():
            model.set_submodule(name, layer)

    undo = partial(install, config._attn_implementation, layers)
    install(IMPLEMENTATION, {name: BySequence(layer) for name, layer in layers.items()})
    return undo


def _agrees(target: TorchTarget, tokens: list[int], expected: Any) -> bool:
    """Reads a prompt, verifies drafts of which one is right, and goes on beside another sequence."""
    sequence, other = target.open([]), target.open([])
    target.reserve(sequence, 16)
    target.reserve(other, 16)
    target.extend([Rows.chain(sequence, tokens[:3])])
    target.keep(sequence, range(3))
    target.extend([Rows(sequence, [*tokens[3:5], *tokens[:2]], range(-1, 3), range(4))])
    target.keep(sequence, range(2))
    scores = target.extend([Rows.chain(other, tokens[:2], [1]), Rows.chain(sequence, tokens[5:], [0, 1])])
    error = np.stack([scores.logits(row) for row in range(3)]) - expected[[1, 5, 6]]
    return bool(error.std(1).max() <= _TOLERANCE[target.model.dtype] * expected.std())
