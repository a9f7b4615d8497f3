"""The f16 memory of the KV cache, and attention over it."""

import numpy as np

from foredraft.backends.native import _kernels
from foredraft.backends.native._kernels import PAGE_SLOTS
from foredraft.backends.native.memory import reserve
from foredraft.backends.native.ops import Traced
from foredraft.models.llama_config import LlamaConfig


def bytes_per_token(config: LlamaConfig) -> int:
    width = config.head_dim + _kernels.CachedAttention.value_width(config.head_dim)
    return 2 * config.layers * config.kv_heads * width


class KVCache:
    def __init__(self, config: LlamaConfig, pages: int) -> None:
        memory = reserve(pages * PAGE_SLOTS * bytes_per_token(config)).view(np.uint16)
        self._pages = memory.reshape(pages, -1)
        heads = memory.reshape(pages, config.layers * config.kv_heads, -1)
        key_halves = config.head_dim * PAGE_SLOTS
        # Both as [page, slot, layer and head, dimension].
        self._keys = heads[..., :key_halves].reshape(*heads.shape[:2], -1, PAGE_SLOTS).transpose(0, 3, 1, 2)
        self._values = heads[..., key_halves:].reshape(*heads.shape[:2], PAGE_SLOTS, -1).transpose(0, 2, 1, 3)
        self._windows = config.windows
        self._attention = _kernels.CachedAttention(
            memory.reshape(pages, config.layers, config.kv_heads, -1),
            config.heads,
            config.rope.frequencies,
            config.rope.amplitude,
        )

    def attend(self, layer: int, queries: Traced, keys: Traced, values: Traced) -> Traced:
        out = queries.recording.new_value(queries.width)
        queries.recording.program.add_attention(
            self._attention,
            layer,
            self._windows[layer],
            queries.buffer,
            keys.buffer,
            values.buffer,
            out.buffer,
        )
        return out

    def copy_page(self, source: int, destination: int) -> None:
        self._pages[destination] = self._pages[source]

    def move_slot(self, pages: list[int], source: int, destination: int) -> None:
        old, new = ((pages[slot // PAGE_SLOTS], slot % PAGE_SLOTS) for slot in (source, destination))
        self._keys[new] = self._keys[old]
        self._values[new] = self._values[old]
