"""The file system that a path or a URL lies on."""

from typing import Any

from truestep.errors import UsageError, require


def locate(url: str) -> tuple[Any, str]:
    """The fsspec file system, and the path within it."""
    import fsspec

    require_client(url)
    try:
        system, path = fsspec.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {url}: {error}") from None
    return system, path


def require_client(url: str) -> None:
    if url.startswith("s3://"):
        require("s3fs", "s3")
