"""Fill-in-the-middle prompts, for the models whose tokenizers have the tokens."""

from foredraft.errors import InputError
from foredraft.text.reply_formats import CONTROL_TOKEN
from foredraft.text.tokenizer import Tokenizer

_BAR = "\uff5c"  # DeepSeek's tokens have a full-width bar
_LAYOUTS = (
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",  # Qwen, CodeGemma, Granite 4
    "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",  # StarCoder
    f"<{_BAR}fim▁begin{_BAR}>{{prefix}}<{_BAR}fim▁hole{_BAR}>{{suffix}}<{_BAR}fim▁end{_BAR}>",
    "<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>",  # GLM
    "[SUFFIX]{suffix}[PREFIX]{prefix}",  # Codestral
)
_ENDS = ("<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>")


def infill_prompt(tokenizer: Tokenizer, prefix: str, suffix: str) -> str:
    if (layout := infill_layout(tokenizer)) is None:
        raise InputError("this model has no fill-in-the-middle tokens, so it cannot use a suffix")
    return layout.format(prefix=prefix, suffix=suffix)


def infill_layout(tokenizer: Tokenizer) -> str | None:
    known = (layout for layout in _LAYOUTS if None not in map(tokenizer.id_of, CONTROL_TOKEN.findall(layout)))
    return next(known, None)


def infill_end_tokens(tokenizer: Tokenizer) -> list[int]:
    """An instruct model ends a middle as its base model did, not with its own end-of-turn token."""
    names = (*_ENDS, *CONTROL_TOKEN.findall(infill_layout(tokenizer) or ""))
    return [token for token in map(tokenizer.id_of, names) if token is not None]
