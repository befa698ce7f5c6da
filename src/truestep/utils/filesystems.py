"""Opening the fsspec file system that a path or a URL lies on."""

from typing import Any

from truestep.errors import UsageError, require

S3_RETRY_DELAYS = (0.2, 0.4, 0.8, 1.6)
"""Seconds before each repeat of an S3 request that failed."""


def locate(url: str) -> tuple[Any, str]:
    """The fsspec file system, and the path within it."""
    try:
        return open_filesystem(url)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {url}: {error}") from None


def open_filesystem(url: str, **options: Any) -> tuple[Any, str]:
    """Like `locate`, but with options for the file system, and with fsspec's own errors."""
    import fsspec

    if not url.startswith(("s3://", "s3a://")):
        system, path = fsspec.url_to_fs(url, **options)
        return system, path
    require("s3fs", "s3")
    # botocore draws its retry delays from `random`, on a background thread. That would change
    # the numbers that training draws, so its retries are replaced by ones with fixed delays.
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    client_config = {**configured, "retries": {"mode": "legacy", "total_max_attempts": 1}}
    system, path = fsspec.url_to_fs(url, config_kwargs=client_config, **options)
    system.s3.meta.events.register("needs-retry.s3", _s3_retry_delay, unique_id="truestep-retry")
    return system, path


def _s3_retry_delay(response: Any, attempts: int, **_: Any) -> float | None:
    """botocore's `needs-retry` handler: the seconds to wait, or None not to retry."""
    failed = response is None or response[0].status_code in (408, 429, 500, 502, 503, 504)
    if failed and attempts <= len(S3_RETRY_DELAYS):
        return S3_RETRY_DELAYS[attempts - 1]
    return None
