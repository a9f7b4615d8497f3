"""Turns a prompt's images into what a vision-language model reads, with the checkpoint's own settings."""

import copy
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers

from foredraft.backends.torch.pretrained import failing_as
from foredraft.checkpoints.hub import Source
from foredraft.decoding.protocols import Images
from foredraft.errors import InputError
from foredraft.text.control_tokens import ESCAPE, escaping_pipeline

MAX_PIXEL_BYTES = 2 << 30  # of a prompt's images, as the model reads them
_FEW_IMAGES = 4


class TorchImageReader:
    """For a model that runs whole on the torch back end."""

    def __init__(self, model: Any, source: Source) -> None:
        self._model, self._processor = model, ImageProcessor(source)

    def read(self, text: str, images: Sequence[Any]) -> tuple[list[int], Images]:
        tokens, described = self._processor.read(text, images)
        return tokens, replace(
            described, inputs={name: self._place(x) for name, x in described.inputs.items()}
        )

    def _place(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self._model.device, self._model.dtype if value.is_floating_point() else None)


class ImageProcessor:
    def __init__(self, source: Source) -> None:
        self._source = source

    def read(self, text: str, images: Sequence[Any]) -> tuple[list[int], Images]:
        processor = self._escaping_processor if ESCAPE in text else self._processor
        with failing_as("the model's processor refused these images"):
            self._check_size(images)
            made = processor(
                text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt"
            )
        ids = made.pop("input_ids")
        made.pop("attention_mask", None)
        tokens: list[int] = ids[0].tolist()
        marks = set(processor.image_token_ids)
        length = max((end for end, token in enumerate(tokens, 1) if token in marks), default=len(tokens) - 1)
        digest = hashlib.sha256(repr((tokens[:length], [image.size for image in images])).encode())
        for image in images:
            digest.update(image.tobytes())
        inputs = {
            name: value[:, :length] if name.endswith("type_ids") else value for name, value in made.items()
        }
        return tokens, Images(length, int.from_bytes(digest.digest()), inputs)

    @cached_property
    def _escaping_processor(self) -> Any:
        processor = copy.copy(self._processor)
        tokenizer = processor.tokenizer = copy.copy(processor.tokenizer)
        tokenizer._tokenizer = escaping_pipeline(tokenizer.backend_tokenizer, str(processor.chat_template))
        return processor

    def _check_size(self, images: Sequence[Any]) -> None:
        """Some processors enlarge any image to tens of megabytes, so a small file can ask for much memory."""
        by_size, total = dict[tuple[int, int], int](), 0
        for count, image in enumerate(images if len(images) > _FEW_IMAGES else ()):
            if image.size not in by_size:
                made = self._processor.image_processor([image], return_tensors="pt")
                by_size[image.size] = sum(x.nbytes for x in made.values() if isinstance(x, torch.Tensor))
            if (total := total + by_size[image.size]) > MAX_PIXEL_BYTES:
                raise InputError(
                    f"{len(images)} images take too much memory; send at most {count} like these"
                )

    @cached_property
    def _processor(self) -> Any:
        """Loaded for the first image: some need torchvision, and text alone does not."""
        loader: Any = transformers.AutoProcessor
        with failing_as(f"cannot load the image processor of {self._source.name}"):
            return loader.from_pretrained(self._source.folder, trust_remote_code=False)
