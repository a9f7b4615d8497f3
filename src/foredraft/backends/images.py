"""Images for our own families, which leave the vision tower to transformers."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from foredraft.checkpoints.checkpoint import Description
from foredraft.decoding.protocols import ImageReader, Images
from foredraft.errors import require_extra


class EmbeddingImageReader:
    """PyTorch is imported for the first image, so text alone neither needs it nor waits for it."""

    def __init__(self, description: Description, threads: int) -> None:
        self._description, self._threads = description, threads

    def read(self, text: str, images: Sequence[Any]) -> tuple[list[int], Images]:
        return self._tower.read(text, images)

    @cached_property
    def _tower(self) -> ImageReader:
        require_extra("torch", "reading images", "torch", "transformers")
        from foredraft.backends.torch.vision_tower import VisionTower

        return VisionTower(self._description, self._threads)
