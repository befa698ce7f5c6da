"""Opens the fsspec file system for a path or a URL."""

from typing import Any

from truestep.errors import UsageError, require

S3_RETRY_DELAYS = (0.2, 0.4, 0.8, 1.6)
"""Seconds to wait before each retry of a failed S3 request."""


def locate(url: str) -> tuple[Any, str]:
    """Return the fsspec file system for a path or URL, and the path within that file system."""
    try:
        return open_filesystem(url)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {url}: {error}") from None


def open_filesystem(url: str, **options: Any) -> tuple[Any, str]:
    """Like `locate`, but takes file system options and does not wrap errors in `UsageError`."""
    import fsspec

    if not url.startswith(("s3://", "s3a://")):
        system, path = fsspec.url_to_fs(url, **options)
        return system, path
    require("s3fs", "s3")
    # Replace botocore's retries with ones that have fixed delays. botocore draws its delays from
    # `random` on a background thread, which would change the random numbers that training gets.
    configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
    client_config = {**configured, "retries": {"mode": "legacy", "total_max_attempts": 1}}
    system, path = fsspec.url_to_fs(url, config_kwargs=client_config, **options)
    system.s3.meta.events.register("needs-retry.s3", _s3_retry_delay, unique_id="truestep-retry")
    return system, path


def _s3_retry_delay(response: Any, attempts: int, **_: Any) -> float | None:
    """A botocore `needs-retry` handler. Returns the seconds to wait, or None for no retry."""
    failed = response is None or response[0].status_code in (408, 429, 500, 502, 503, 504)
    if failed and attempts <= len(S3_RETRY_DELAYS):
        return S3_RETRY_DELAYS[attempts - 1]
    return None
