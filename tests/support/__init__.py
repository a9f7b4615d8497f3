"""Models and helpers that the tests share."""

import json
import os
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from foredraft import Engine, Speculation
from foredraft.decoding.protocols import Rows
from foredraft.jobs.bench.compare import BUNDLED
from foredraft.jobs.prompt_file import read_prompts
from support.without_torch import HAS_TORCH, NoReference, write_llama

ROOT = Path(__file__).parents[2]
SMALL, MEDIUM = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
PLAIN = Speculation(policy="off")
PROMPTS = [record.messages for record in read_prompts(BUNDLED)]
SHORT_PROMPTS = [messages for messages in PROMPTS if len(messages[0]["content"]) < 300]
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "<s>assistant:{% if enable_thinking is false %} (no thinking){% endif %}"
)


def need(present, what):
    """CI installs everything, so there a test may not skip."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_program(name, package):
    need(path := shutil.which(name), package)
    return path


def user(text):
    return [{"role": "user", "content": text}]


def byte_tokenizer():
    """Three special tokens, then a token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", *alphabet])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer


def make_checkpoint(folder, family="llama", dtype=None, shard_size="1GB", seed=0, **settings):
    """Saves a tiny random model with awkward sizes, by default in bf16, and returns it in float32.

    Without PyTorch, a plain Llama is still saved, and a test skips only if it uses what is returned.
    """
    sizes = {
        "vocab_size": 259, "hidden_size": 72, "intermediate_size": 100, "num_hidden_layers": 2,
        "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 12, "max_position_embeddings": 512,
        "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip
    if not HAS_TORCH and family == "llama" and settings.keys() <= {*sizes, "tie_word_embeddings"}:
        write_llama(folder, sizes | settings, seed)
        save_tokenizer(folder)
        return NoReference()
    import torch
    import transformers

    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **{**sizes, **settings})
    return save_model(transformers.AutoModelForCausalLM, config, folder, dtype or torch.bfloat16, shard_size)


def randomise(model):
    import torch

    with torch.no_grad():
        for name, weight in model.named_parameters():
            fan_in = weight.shape[1] if weight.ndim == 2 else weight.shape[-1] if weight.ndim else 1
            spread = 0.3 if weight.ndim <= 1 else 1.3 / fan_in**0.5
            weight.copy_((torch.randn_like(weight) * spread + ("norm" in name or "ln_" in name)).bfloat16())
    return model.eval()


def save_model(loader, config, folder, dtype=None, shard_size="1GB"):
    import torch

    randomise(loader.from_config(config)).to(dtype or torch.float32).save_pretrained(
        folder, max_shard_size=shard_size
    )
    save_tokenizer(folder)
    return loader.from_pretrained(folder, dtype=torch.float32)


def save_tokenizer(folder):
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": TEMPLATE, "eos_token": "</s>"})
    )


def edit_config(folder, file="config.json", **changes):
    path = folder / file
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes))


@cache
def real_engine(model=MEDIUM, draft=SMALL, weights="q8"):
    return Engine.load(model, draft, weights=weights)


def prefill_logits(target, tokens):
    """Every row's logits from one pass."""
    sequence = target.open([])
    assert target.reserve(sequence, len(tokens))
    scores = target.extend([Rows.chain(sequence, tokens, range(len(tokens)))])
    logits = np.stack([scores.logits(row) for row in range(len(tokens))])
    target.release(sequence)
    return logits


def reference_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def assert_frequencies(counts, probabilities):
    """A chi-squared test that a correct sampler fails about once in a million."""
    assert set(counts) <= {outcome for outcome, p in probabilities.items() if p > 0}
    total = sum(counts.values())
    expected = {outcome: p * total for outcome, p in probabilities.items() if p * total >= 5}
    statistic = sum((counts[outcome] - mean) ** 2 / mean for outcome, mean in expected.items())
    freedom = len(expected)
    assert statistic < freedom * (1 - 2 / (9 * freedom) + 4.75 * (2 / (9 * freedom)) ** 0.5) ** 3
