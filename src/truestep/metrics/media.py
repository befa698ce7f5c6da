"""What can be logged besides numbers: `trainer.log({"sample": ts.Text("...")})`."""

import struct
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from truestep.errors import UsageError

Cell = str | int | float | bool | None

_PNG_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by number of channels: grey, RGB and RGBA


@dataclass(frozen=True)
class Text:
    """Text that is shown literally, never as markup."""

    text: str

    def __post_init__(self) -> None:
        if not isinstance(self.text, str):
            raise UsageError(f"ts.Text takes a string, not a {type(self.text).__name__}.")


@dataclass(init=False)
class Table:
    """Named columns, and rows that are sequences or dicts of numbers and strings."""

    columns: list[str]
    rows: list[list[Cell]]

    def __init__(self, columns: Iterable[str], rows: Iterable[Any]) -> None:
        names = list(columns)
        self.columns = [str(name) for name in names]
        self.rows = []
        for index, row in enumerate(rows):
            cells = [row.get(name) for name in names] if isinstance(row, Mapping) else row
            if not isinstance(cells, Iterable) or len(cells := list(cells)) != len(names):
                raise UsageError(
                    f"Row {index} of a ts.Table needs one cell for each of {self.columns}, "
                    f"but it is {row!r:.80}."
                )
            self.rows.append([_cell(cell) for cell in cells])


@dataclass(init=False, repr=False)
class Image:
    """A picture: a tensor, an array, a PIL image, or the bytes of a PNG file.

    Pixels are (height, width), or have 1, 3 or 4 channels first or last. Floats run from 0 to 1
    and integers from 0 to 255.
    """

    png: bytes

    def __init__(self, image: Any) -> None:
        self.png = image if isinstance(image, bytes) else _png(_pixels(image))
        if not self.png.startswith(b"\x89PNG"):
            raise UsageError("The bytes given to ts.Image are not a PNG file.")

    @property
    def size(self) -> tuple[int, int]:
        """Width and height."""
        return struct.unpack_from(">II", self.png, 16)


Value = float | Text | Image | Table


def _cell(value: Any) -> Cell:
    if hasattr(value, "tolist"):
        value = value.tolist()
    return value if isinstance(value, Cell) else str(value)


def _pixels(image: Any) -> Any:
    """Convert an image to a uint8 array of shape (height, width, channels)."""
    import numpy as np

    is_tensor = hasattr(image, "detach")
    if is_tensor:
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    elif hasattr(image, "convert"):  # a PIL image
        image = image.convert("RGBA")
    pixels = np.asarray(image)
    given = f"{pixels.dtype} of shape {pixels.shape}"
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and len(pixels) in _PNG_COLOUR_TYPES:
        # If the shape is ambiguous, a tensor is channels-first and an array channels-last.
        channels_first = is_tensor or pixels.shape[2] not in _PNG_COLOUR_TYPES
        pixels = pixels.transpose(1, 2, 0) if channels_first else pixels
    is_image = pixels.ndim == 3 and pixels.shape[2] in _PNG_COLOUR_TYPES and pixels.size
    if not is_image or pixels.dtype.kind not in "biuf":
        raise UsageError(
            "ts.Image takes one picture: numbers shaped (height, width), or with 1, 3 or 4 "
            f"channels first or last. It got {given}."
        )
    if pixels.dtype.kind in "bf":
        pixels = np.rint(np.nan_to_num(pixels).clip(0, 1) * 255.0)
    return pixels.clip(0, 255).astype(np.uint8)


def _png(pixels: Any) -> bytes:
    """Encode a PNG file by hand, so that logging an image does not need Pillow."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 8, _PNG_COLOUR_TYPES[channels], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels))
    png = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + rows, b"IEND"):
        png += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return png
