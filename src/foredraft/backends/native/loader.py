"""Loads a target and its draft model or head, having checked that they fit in memory together."""

from collections.abc import Callable, Sequence

import numpy as np

from foredraft.backends.native import _kernels
from foredraft.backends.native.hardware import memory_limit
from foredraft.backends.native.head import NativeHead
from foredraft.backends.native.kv_cache import bytes_per_token
from foredraft.backends.native.ops import WEIGHT_FORMATS
from foredraft.backends.native.target import NativeTarget
from foredraft.checkpoints.checkpoint import Checkpoint, Description, describes_head
from foredraft.errors import InputError
from foredraft.models.eagle3_checkpoint import open_eagle3
from foredraft.models.eagle3_config import read_eagle3_config
from foredraft.models.llama import Tables
from foredraft.models.llama_config import LlamaConfig, read_llama_config

_LEAST_DEFAULT_CACHE = 8192  # tokens, so that a model with a short context can still batch


def load_models(
    processor: _kernels.Processor,
    main: Checkpoint,
    draft: Description | None,
    formats: tuple[str, str],
    cache_tokens: int | None,
    progress: Callable[[str], None],
    captures: Sequence[int] = (),
) -> tuple[NativeTarget, NativeTarget | NativeHead | None]:
    """`formats` are the target's and the drafter's. A head chooses the `captures` itself."""
    config = read_llama_config(main.config, main.name)
    configs, sibling = [config], None
    if draft and describes_head(draft.config):
        head_config = read_eagle3_config(draft.config, draft.name, config)
        configs, captures = [config, head_config.decoder], head_config.captures
    elif draft:
        sibling = main.sibling(draft)
        configs.append(read_llama_config(draft.config, draft.name))
    cache_tokens = _cache_tokens(configs, formats, len(captures), cache_tokens)

    # Every file is fetched and checked before the slow part begins.
    weights, sibling_weights = main.open_weights(), sibling.open_weights() if sibling else None
    head = open_eagle3(draft, config, Tables(config, weights)) if draft and not sibling else None
    progress(f"Loading {main.name}")
    target = NativeTarget(processor, config, weights, formats[0], cache_tokens, captures)
    if draft:
        progress(f"Loading {draft.name}")
    if sibling_weights:
        return target, NativeTarget(processor, configs[1], sibling_weights, formats[1], cache_tokens)
    if head:
        hot = np.union1d(head.vocabulary, np.array(sorted(main.end_tokens), np.int64))
        target.hot_vocabulary = hot[(hot >= 0) & (hot < target.vocab_size)]
        return target, NativeHead(processor, head, formats[1], cache_tokens)
    return target, None


def _cache_tokens(
    configs: list[LlamaConfig], formats: Sequence[str], captures: int, asked: int | None
) -> int:
    needed = sum(map(_weight_bytes, configs, formats))
    per_token = bytes_per_token(configs[0], captures) + sum(map(bytes_per_token, configs[1:]))
    fitting = (memory_limit() - needed) // per_token
    if fitting < 2 * _kernels.PAGE_SLOTS:
        raise InputError(
            f"the weights need {needed / 1e9:.1f} GB, and memory is {memory_limit() / 1e9:.1f} GB; "
            "use a smaller model or weight format"
        )
    if asked is None:
        return min(max(configs[0].context_length, _LEAST_DEFAULT_CACHE), fitting // 2)
    if type(asked) is not int or not 2 <= asked <= fitting:
        raise InputError(f"cache_tokens must be from 2 to the {fitting} that memory holds, not {asked!r}")
    return asked


def _weight_bytes(config: LlamaConfig, form: str) -> int:
    ordinary, sensitive = WEIGHT_FORMATS[form]
    channels = 2 * (config.heads + config.kv_heads) * config.head_dim + 3 * config.intermediate_size
    layers = config.layers * _kernels.Matrix.bytes_for(min(channels, 1 << 24), config.hidden_size, ordinary)
    head = _kernels.Matrix.bytes_for(config.vocab_size, config.hidden_size, sensitive)
    return layers + head
