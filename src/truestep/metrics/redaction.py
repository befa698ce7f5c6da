"""Turns settings into plain values with no credentials, to be saved or sent to a tracker."""

import dataclasses
import enum
import os
import re
from collections.abc import Mapping, Set
from typing import Any

import pydantic

from truestep.cadence import Cadence
from truestep.utils.credentials import HIDDEN, is_reference, is_secret, scrub


def redact(value: Any) -> Any:
    """`value` as dicts, lists, numbers and strings, with its credentials hidden.

    Any other object becomes the name of its class, because its `repr` could hold a secret.
    """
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
        return _redact_list(list(value))
    if getattr(value, "ndim", None) == 0:
        return redact(value.item())
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', None)}.{named.__qualname__}"


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts into one dict with dotted keys, such as `log.project`."""
    flat = {}
    for key, value in settings.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def setting_changed(key: str, saved: Any, now: Any) -> bool:
    """Whether an entry of `flatten(redact(settings))` differs from its value in a checkpoint.

    Checkpoints from version 0.1 hide fewer kinds of secrets, so the saved value is redacted again.
    They also hide all of a connection string after `;password=`, so that part is not compared.
    """
    if saved == now:
        return False
    saved = _redact_field(key.rpartition(".")[2], saved)
    without_rest = re.sub(r"(?<==\*\*\*);[^&\s\"']*", "", repr(now))
    return bool(saved != now and repr(saved) != without_rest)


def was_hidden(key: str, value: Any) -> bool:
    """Whether a saved setting contains a `***` that `redact` put in place of a credential."""
    if not isinstance(value, str) or HIDDEN not in value:
        return False
    return bool(_redact_field(key, value.replace(HIDDEN, "stand-in")) == value)


def _redact_field(key: str, value: Any) -> Any:
    plain = redact(value)
    reveals_nothing = plain is None or isinstance(plain, bool) or is_reference(plain)
    return HIDDEN if is_secret(key) and not reveals_nothing else plain


def _redact_list(items: list[Any]) -> list[Any]:
    """Redact each item. Also hide an item that follows a secret option, such as `--password`."""
    redacted, option = [], ""
    for item in items:
        is_option = isinstance(item, str) and item.startswith("--")
        redacted.append(redact(item) if is_option else _redact_field(option, item))
        option = item if is_option and "=" not in item else ""
    return redacted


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
