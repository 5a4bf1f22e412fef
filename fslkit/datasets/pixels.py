"""From a file or a PIL image of any mode, depth and orientation, to upright 8-bit pixels."""

import io
import re
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from PIL.TiffImagePlugin import BITSPERSAMPLE, SAMPLEFORMAT

Source = Path | Image.Image

MAX_PIXELS = 120_000_000
# Not all of Pillow's: some of those start other programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "HEIF", "AVIF", "PPM", "JPEG2000")

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"eXIf")  # eXIf says which way is up
_SENSOR_BITS = (1, 8, 10, 12, 14, 16)
_FLOAT_WHITES = (1, 255, 65535)
_OVERSHOOT = 1.25  # a filtered or resampled float image may pass its white by this factor
_STRAY_SHARE = 1e-4  # of the pixels, which may be hot or dead without setting the scale


def load(source: Source) -> Image.Image:
    """The image as RGB, or as RGBA if it has transparency. A fault raises a ValueError or OSError with its name."""
    name = name_of(source)
    if isinstance(source, Image.Image):
        return _decode(source, name)
    with source.open("rb") as file:
        try:
            return _decode(file, name)
        except ValueError:  # Pillow refuses a whole PNG for a long editing history or a broken comment
            file.seek(0)
            if file.read(len(_PNG_SIGNATURE)) != _PNG_SIGNATURE:
                raise
            return _decode(_without_metadata(file.read()), name)


def on_white(image: Image.Image) -> Image.Image:
    """RGB, from what `load` returns."""
    if image.mode == "RGB":
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def name_of(source: Source) -> str:
    """What a message calls it."""
    return (str(getattr(source, "filename", "")) or "The image") if isinstance(source, Image.Image) else str(source)


def is_image(path: Path) -> bool:
    """Whether a file begins as one of the formats does, whatever its name."""
    try:
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            return file.read(len(_PNG_SIGNATURE)) == _PNG_SIGNATURE or bool(Image.open(file, formats=_formats()))
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False


@cache
def _formats() -> tuple[str, ...]:
    """Those that this Pillow has. It gained AVIF in version 11.3."""
    from pillow_heif import register_heif_opener

    register_heif_opener()
    Image.init()
    return tuple(name for name in FORMATS if name in Image.OPEN)


def _decode(source: BinaryIO | Image.Image, name: str) -> Image.Image:
    formats = _formats()
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow's are about metadata, or about the size
            image = source if isinstance(source, Image.Image) else Image.open(source, formats=formats)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            return _in_8_bits(image)
    except Image.DecompressionBombError:
        limit = MAX_PIXELS // 10**6
        raise ValueError(f"{name} has more than the limit of {limit} million pixels. Scale it down.") from None
    except Exception as error:  # each decoder has errors of its own
        if isinstance(source, Image.Image):
            raise ValueError(f"{name} is damaged, or was closed before its pixels were loaded.") from error
        raise ValueError(
            f"{name} is damaged, or is in none of the formats {', '.join(formats)}. Replace it, or save it as PNG."
        ) from error


def _without_metadata(chunks: bytes) -> BinaryIO:
    """A PNG file of only those chunks that describe the pixels. A chunk is a length, a type, data and a checksum."""
    kept, start = [_PNG_SIGNATURE], 0
    while start < len(chunks):
        end = start + 12 + int.from_bytes(chunks[start : start + 4])
        if chunks[start + 4 : start + 8] in _PNG_PIXEL_CHUNKS:
            kept.append(chunks[start:end])
        start = end
    return io.BytesIO(b"".join(kept))


def _upright(stored: Image.Image) -> Image.Image:
    """A copy that is turned as the orientation tag says. Its other metadata, which may be broken, is left behind."""
    image = stored.copy()
    image.info = {key: value for key, value in image.info.items() if key == "transparency"}
    with suppress(Exception):  # broken metadata says nothing about the orientation
        image.getexif()[ExifTags.Base.Orientation] = stored.getexif()[ExifTags.Base.Orientation]
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _in_8_bits(stored: Image.Image) -> Image.Image:
    tags = getattr(stored, "tag_v2", {})
    unsigned_32 = tags.get(BITSPERSAMPLE) == (32,) and tags.get(SAMPLEFORMAT, (1,)) == (1,)
    colour_16 = stored.mode == "RGB" and re.search(";16[BLN]", str(getattr(stored, "tile", "")))
    image = _upright(stored)
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits, and not scale them
        values = np.asarray(image)
        image = Image.fromarray(_to_bytes(values.view(np.uint32) if unsigned_32 else values))
    elif colour_16:  # Pillow keeps the upper byte, of which a 12-bit camera fills only half
        image = Image.fromarray(_to_bytes(np.asarray(image).astype(np.uint16) * 257))
    return image.convert("RGBA" if image.has_transparency_data else "RGB")


def _to_bytes(values: NDArray) -> NDArray:
    """Scale integers or floats to 0 to 255. The file does not say which value is white, so their range decides."""
    finite = values[np.isfinite(values)]
    if not finite.size:
        return np.zeros(values.shape, np.uint8)
    low, high = np.quantile(finite, [_STRAY_SHARE, 1 - _STRAY_SHARE], method="nearest").astype(float)
    if low == high:  # those few pixels are all that there is to see
        low, high = float(finite.min()), float(finite.max())

    if low < (1 - _OVERSHOOT) * high or high <= 0:  # signed values
        black, white = low, high
    elif values.dtype.kind == "f":
        black, white = 0, next((top for top in _FLOAT_WHITES if top / 4 <= high <= top * _OVERSHOOT), high)
    else:
        n_bits = int(high).bit_length()
        black, white = 0, 2 ** next((depth for depth in _SENSOR_BITS if depth >= n_bits), n_bits) - 1
    shades = (np.nan_to_num(values.astype(np.float32), nan=black).clip(black, white) - black) / (white - black or 1)
    return (255 * shades).round().astype(np.uint8)
