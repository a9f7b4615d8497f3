"""Counts a drafter's tokens a round on recorded replies, so that no large model runs and no timing counts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from safetensors.numpy import save_file

from foredraft import Engine, Sampling, Speculation
from foredraft.decoding.sampler import Sampler

_BATCH = 8
_WIDTH = 32

Replies = list[tuple[list[int], list[int]]]  # a prompt's tokens, and the reply's


def save_stand_in(folder: Path, pipeline: Any, settings: dict[str, Any]) -> None:
    """A model of one layer, which only lends its tokenizer and its template."""
    vocab_size, layer = pipeline.get_vocab_size(), "model.layers.0"
    matrices = [*(f"self_attn.{x}_proj" for x in "qkvo"), *(f"mlp.{x}_proj" for x in ("gate", "up", "down"))]
    norms = [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm", "model.norm"]
    shapes = {f"{layer}.{name}": [_WIDTH, _WIDTH] for name in matrices} | {name: [_WIDTH] for name in norms}
    shapes["model.embed_tokens"] = [vocab_size, _WIDTH]
    random = np.random.default_rng(0)
    tensors = {f"{name}.weight": random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "llama", "vocab_size": vocab_size, "hidden_size": _WIDTH, "intermediate_size": _WIDTH,
        "num_hidden_layers": 1, "num_attention_heads": 1, "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }  # fmt: skip
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    pipeline.save(str(folder / "tokenizer.json"))


def tokens_a_round(target: str, draft: str, replies: Replies, speculation: Speculation) -> float:
    """Drafts for the replies. The target's own choices are replaced by the recorded ones."""
    recorded: dict[Sampler, Iterator[int]] = {}
    with (
        Engine.load(target, draft, threads=1, cache_tokens=32768) as engine,
        patch.object(Sampler, "is_greedy", False),  # so that every token goes through `choose`
        patch.object(Sampler, "choose", lambda sampler, scores, row: next(recorded[sampler])),
    ):
        requests = []
        for prompt, reply in replies:
            sampling = Sampling(0, max_tokens=len(reply), ignore_eos=True)
            requests.append(engine.request(prompt, sampling, speculation))
            recorded[requests[-1].sampler] = iter(reply)
        for start in range(0, len(requests), _BATCH):
            for _ in engine.run(requests[start : start + _BATCH]):
                pass
    assert [request.output for request in requests] == [reply for _, reply in replies]
    return sum(len(reply) - 1 for _, reply in replies) / sum(request.stats.rounds for request in requests)
