"""Reading an image file, decoding it to RGB, and computing its two fingerprints."""

from __future__ import annotations

import contextlib
import hashlib
import io
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin
from scipy.fft import dctn

from clipstudy.files import Json

MAX_PIXELS = 175_000_000
MAX_FILE_BYTES = 1_000_000_000
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")
PIXEL_HASH_BYTES = 8


def describe(root: Path, sample: Json) -> str:
    """Name a sample's image for a message: its path, or `TAR:MEMBER`."""
    path = str(root / sample["path"])
    return f"{path}:{sample['member']}" if "member" in sample else path


def read_sample(root: Path, sample: Json) -> bytes:
    """Read the bytes of a sample's image. An image in a tar is read in place."""
    with open(os.path.join(root, sample["path"]), "rb") as file:
        size = sample.get("size", os.fstat(file.fileno()).st_size)
        if size > MAX_FILE_BYTES:
            raise ValueError(f"{size:,} bytes, which is over the limit of {MAX_FILE_BYTES:,} for an image")
        file.seek(sample.get("offset", 0))
        return file.read(sample.get("size", -1))


def decode_image(data: bytes) -> Image.Image:
    """Decode an image file to the RGB that every stage sees: upright, with 8 bits a channel, and on a white background.

    If the file cannot be used, a ValueError says why.
    """
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # a colour profile can be over the usual 1 MB
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
    except Image.UnidentifiedImageError:
        raise ValueError(f"not an image, it starts {data[:24]!r}" if data else "the file is empty") from None
    except Image.DecompressionBombError:
        raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many kinds of error
        raise ValueError(str(error)) from error

    with contextlib.suppress(Exception):  # if the EXIF block is damaged, the image stays as it is stored
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no agreed range")
    if image.mode.startswith("I"):
        image = high_byte(image)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def high_byte(image: Image.Image) -> Image.Image:
    """Convert 16-bit grey to 8 bits. Pillow's `convert` would make every value above 255 white."""
    values = np.asarray(image)
    is_transparent = values == image.info.get("transparency", -1)
    grey = np.where(is_transparent, 255, values.clip(0, 65535) >> 8)
    return Image.fromarray(grey.astype(np.uint8))


def pixel_hash(image: Image.Image) -> bytes:
    """Compute the exact fingerprint, which changes if any pixel does."""
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()[:PIXEL_HASH_BYTES]


def look(image: Image.Image) -> np.ndarray:
    """Compute the perceptual fingerprint, int8 [143], which is similar for images that look alike.

    It holds the 12 x 12 lowest frequencies of the grey image, without the mean. Each is weighted by its frequency.
    Without the weights, all line drawings would look alike: a dark patch on a white page.
    """
    grey = np.asarray(image.convert("L").resize((32, 32), Image.Resampling.BICUBIC), np.float64)  # [32, 32]
    spectrum = dctn(grey, norm="ortho")[:12, :12]
    frequency = np.hypot(*np.indices((12, 12)))
    weighted = (spectrum * frequency).ravel()[1:]  # [143]
    largest = np.abs(weighted).max()
    if largest <= 1:  # a blank image
        return np.zeros(len(weighted), np.int8)
    return np.asarray(np.round(weighted * 127 / largest), np.int8)
