"""The file system that a path or a URL lies on."""

from typing import Any

import fsspec

from truestep.errors import UsageError


def locate(url: str) -> tuple[Any, str]:
    """The fsspec file system, and the path within it."""
    try:
        system, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {url}: {error}") from None
    return system, path
