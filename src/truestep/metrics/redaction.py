"""Settings as plain values with no credential in them, fit for a file or a tracker."""

import dataclasses
import enum
import os
from collections.abc import Mapping, Set
from typing import Any

import pydantic

from truestep.cadence import Cadence
from truestep.utils.credentials import HIDDEN, is_reference, is_secret, scrub


def redact(value: Any) -> Any:
    """Dicts, lists, numbers and strings. An object is named, as its `repr` may hold anything."""
    if isinstance(value, enum.Enum):
        return redact(value.value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    if isinstance(value, str | os.PathLike | Cadence) or _is_torch_name(value):
        return scrub(str(value))
    if (fields := _fields(value)) is not None:
        return {scrub(str(key)): _redact_field(str(key), item) for key, item in fields.items()}
    if isinstance(value, Set):
        return sorted(map(redact, value), key=str)
    if isinstance(value, list | tuple) or type(value).__name__ == "ListConfig":
        return [redact(item) for item in value]
    if getattr(value, "ndim", None) == 0:
        return redact(value.item())
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _redact_field(key: str, value: Any) -> Any:
    says_nothing = value is None or isinstance(value, bool) or is_reference(value)
    return HIDDEN if is_secret(key) and not says_nothing else redact(value)


def _is_torch_name(value: Any) -> bool:
    return type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "device")


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, pydantic.BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value) if type(value).__name__ in ("Namespace", "SimpleNamespace") else None
