"""The images in chat messages. None is ever fetched from a URL."""

import base64
import binascii
import io
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foredraft.errors import InputError
from foredraft.text.chat_template import Message, is_image_part

MAX_PIXELS = 50_000_000  # in all of a prompt's images
_NEARLY_WHITE = 240
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def image_parts(messages: Sequence[Message]) -> list[Mapping[str, Any]]:
    contents = (message.get("content") for message in messages)
    return [part for parts in contents if isinstance(parts, list) for part in parts if is_image_part(part)]


def open_images(parts: Sequence[Mapping[str, Any]]) -> list[Any]:
    """Decodes the parts to upright RGB images, with any transparency laid on a backdrop."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    images, pixels = [], 0
    for number, part in enumerate(parts, 1):
        source = _data(part.get("image_url")) if part["type"] == "image_url" else part.get("image")
        source = io.BytesIO(source) if isinstance(source, bytes) else source
        if not isinstance(source, Image.Image | io.BytesIO | str | os.PathLike):
            raise InputError(f'image {number} needs a path, bytes or a PIL image as its "image"')
        try:
            image = source if isinstance(source, Image.Image) else Image.open(source, formats=_FORMATS)
            if (pixels := pixels + image.width * image.height) > MAX_PIXELS:
                raise ValueError(f"a prompt's images may have {MAX_PIXELS:,} pixels in all")
            images.append(_as_seen(ImageOps.exif_transpose(image)))
        except UnidentifiedImageError:
            raise InputError(f"image {number} is none of {', '.join(_FORMATS)}; convert it") from None
        except Exception as error:  # a decoder can fail in any way
            raise InputError(f"cannot read image {number}: {error}") from None
    return images


def _as_seen(image: Any) -> Any:
    """The image in RGB as a viewer shows it. `convert` alone drops transparency and clips 16-bit greys."""
    from PIL import Image

    if image.mode.startswith("I;16"):
        grey = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(np.asarray(image) != image.info["transparency"]).convert("L"))
        image = grey
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    # White lettering is made for a dark page, and would vanish on a white one.
    shades = image.convert("L").histogram(mask=image.getchannel("A"))
    backdrop = "black" if any(shades) and not any(shades[:_NEARLY_WHITE]) else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, backdrop), image).convert("RGB")


def _data(image_url: object) -> bytes:
    url = image_url.get("url") if isinstance(image_url, Mapping) else image_url
    if not isinstance(url, str) or not (header := re.match(r"data:[^,]{0,100};base64,", url)):
        raise InputError(
            "an image_url must be a data URL, such as data:image/png;base64,...; none is fetched"
        )
    try:
        return base64.b64decode(url[header.end() :])
    except (binascii.Error, ValueError):
        raise InputError("an image's data URL is not valid base64") from None
