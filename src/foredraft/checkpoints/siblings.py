"""Small models that are known to share a family's tokenizer."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class _Family(NamedTuple):
    model_type: str
    vocab_sizes: tuple[int, ...]
    least_width: int  # a narrower target is too close to the sibling's size to gain from it
    for_chat: str
    for_text: str


# By shape and not by name, so that fine-tunes and folders are known too. The tokenizers are compared later.
_FAMILIES = (
    _Family("llama", (49152,), 960, "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"),
    _Family("llama", (128256,), 4096, "meta-llama/Llama-3.2-1B-Instruct", "meta-llama/Llama-3.2-1B"),
    _Family("qwen2", (151936, 152064), 2048, "Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-0.5B"),
    _Family("qwen3", (151936,), 2560, "Qwen/Qwen3-0.6B", "Qwen/Qwen3-0.6B-Base"),
    _Family("gpt2", (50257,), 1280, "distilbert/distilgpt2", "distilbert/distilgpt2"),
)


def known_sibling(config: Mapping[str, Any], chats: bool) -> str | None:
    width = config.get("hidden_size", config.get("n_embd"))
    for family in _FAMILIES:
        alike = (
            config.get("model_type") == family.model_type and config.get("vocab_size") in family.vocab_sizes
        )
        if alike and isinstance(width, int) and width >= family.least_width:
            return family.for_chat if chats else family.for_text
    return None
