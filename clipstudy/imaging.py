"""Reading an image file, and decoding it to RGB."""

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
MAX_FILE_BYTES = 1_000_000_000  # of an image
IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")


def describe(root: Path, sample: Json) -> str:
    return str(root / sample["path"]) + (f":{sample['member']}" if "member" in sample else "")


def read_sample(root: Path, sample: Json) -> bytes:
    """A file's bytes, or a member's, read in place from its tar."""
    with open(os.path.join(root, sample["path"]), "rb") as file:
        if (size := sample.get("size", os.fstat(file.fileno()).st_size)) > MAX_FILE_BYTES:
            raise ValueError(f"{size:,} bytes, which is over the limit of {MAX_FILE_BYTES:,} for an image")
        file.seek(sample.get("offset", 0))
        return file.read(sample.get("size", -1))


def decode_image(data: bytes) -> Image.Image:
    """The one RGB of an image file: upright, 8 bits deep, on white. Raises ValueError with the cause."""
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # colour profiles can pass its usual 1 MB
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()
    except Image.UnidentifiedImageError:
        raise ValueError(f"not an image, it starts {data[:24]!r}" if data else "the file is empty") from None
    except Image.DecompressionBombError:
        raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise ValueError(str(error)) from error
    with contextlib.suppress(Exception):  # a damaged EXIF block leaves the image as it is stored
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("floating-point pixels have no agreed range")
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        deep = np.asarray(image)
        grey = np.where(deep == image.info.get("transparency", -1), 255, deep.clip(0, 65535) >> 8)
        image = Image.fromarray(grey.astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def pixel_hash(image: Image.Image) -> bytes:
    return hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()[:8]


def look(image: Image.Image) -> np.ndarray:
    """A perceptual fingerprint: the 12 x 12 lowest frequencies of the grey image, less its mean.

    Each is weighted by its frequency. Unweighted, all line drawings look alike: a smudge on a white page.
    """
    grey = np.asarray(image.convert("L").resize((32, 32), Image.Resampling.BICUBIC), np.float64)
    weighted = (dctn(grey, norm="ortho")[:12, :12] * np.hypot(*np.indices((12, 12)))).ravel()[1:]
    largest = np.abs(weighted).max()
    return np.asarray(np.round(weighted * 127 / largest) if largest > 1 else 0 * weighted, np.int8)
