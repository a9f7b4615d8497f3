"""What the runners with a KV cache of their own share."""

from typing import Any

from foredraft.backends.device import Device
from foredraft.cache.paged import Paged, pages_for
from foredraft.models.family import ModelConfig


class Runner(Paged):
    def __init__(
        self, device: Device[Any], config: ModelConfig, cache_tokens: int, captures: int = 0
    ) -> None:
        self.device, self.cache = device, device.kv_cache(config, pages_for(cache_tokens), captures)
        super().__init__(self.cache)
