"""Loads a target and its draft model, having checked that they fit in memory together."""

from collections.abc import Callable, Sequence

from foredraft.backends.native import _kernels
from foredraft.backends.native.hardware import memory_limit
from foredraft.backends.native.kv_cache import bytes_per_token
from foredraft.backends.native.ops import WEIGHT_FORMATS
from foredraft.backends.native.target import NativeTarget
from foredraft.checkpoints.checkpoint import Checkpoint
from foredraft.errors import InputError
from foredraft.models.llama_config import LlamaConfig, read_llama_config

_LEAST_DEFAULT_CACHE = 8192  # tokens, so that a model with a short context can still batch


def load_targets(
    processor: _kernels.Processor,
    models: Sequence[tuple[Checkpoint, str]],
    cache_tokens: int | None,
    progress: Callable[[str], None],
) -> list[NativeTarget]:
    """`models` pairs each checkpoint with its weight format. The first sets the cache's default size."""
    configs = [read_llama_config(checkpoint.config, checkpoint.name) for checkpoint, _ in models]
    needed = sum(_weight_bytes(config, form) for config, (_, form) in zip(configs, models, strict=True))
    fitting = (memory_limit() - needed) // sum(map(bytes_per_token, configs))
    if fitting < 2 * _kernels.PAGE_SLOTS:
        raise InputError(
            f"the weights need {needed / 1e9:.1f} GB, and memory is {memory_limit() / 1e9:.1f} GB; "
            "use a smaller model or weight format"
        )
    if cache_tokens is None:
        cache_tokens = min(max(configs[0].context_length, _LEAST_DEFAULT_CACHE), fitting // 2)
    if type(cache_tokens) is not int or not 2 <= cache_tokens <= fitting:
        raise InputError(
            f"cache_tokens must be from 2 to the {fitting} that memory holds, not {cache_tokens!r}"
        )

    files = [checkpoint.open_weights() for checkpoint, _ in models]
    targets = []
    for (checkpoint, form), config, weights in zip(models, configs, files, strict=True):
        progress(f"Loading {checkpoint.name}")
        targets.append(NativeTarget(processor, config, weights, form, cache_tokens))
    return targets


def _weight_bytes(config: LlamaConfig, form: str) -> int:
    ordinary, sensitive = WEIGHT_FORMATS[form]
    channels = 2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.intermediate_size
    layers = config.layers * _kernels.Matrix.bytes_for(min(channels, 1 << 24), config.hidden_size, ordinary)
    head = _kernels.Matrix.bytes_for(config.vocab_size, config.hidden_size, sensitive)
    return layers + head
