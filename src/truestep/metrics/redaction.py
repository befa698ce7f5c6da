"""Settings as plain values with no credential in them, fit for a file or a tracker."""

import dataclasses
import enum
import os
import re
from collections.abc import Mapping, Set
from typing import Any

import pydantic

from truestep.cadence import Cadence

HIDDEN = "***"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = re.compile(
    r"passw(or)?d|passphrase|secret|credential|authorization|connection_?string"
    r"|(api|access|account|private|license|subscription|encryption|signing|customer)_?key"
    r"|(^|_)(key|auth|pwd|pass|cookies?|sas|dsn|webhook(_url)?)$|token$"
)
# A tokenizer's special tokens, and the few other settings that only sound secret.
_HARMLESS = re.compile(
    r"(^|_)(bos|eos|eot|eod|pad|padding|unk|sep|cls|class|mask|start|end|stop|blank|special|image"
    r"|video|audio|per|next|last|first)_token$"
    r"|(^|_)(text|label|input|output|target|source|sort|metric|image|data|id)_key$"
    r"|(^|_)(forward|backward|single|one|two|first|second|low|high)_pass$"
)
# The second form is a password with a slash in it, which a port and a path are not.
_URL_USER = re.compile(r'(?<=://)(?:[^/\s"]+|[^/\s":]+:(?!\d+/|//)[^\s"@]{1,200})@')
_URL_QUERY = re.compile(
    r"(?i)([?&;][\w.-]{0,40}(?:sig|signature|token|key|keyid|secret|password|credential|auth)=)"
    r"[^&\s\"']+"
)
_KNOWN_TOKEN = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{30,}|gh[pousr]_\w{30,}|sk-[\w-]{30,}|A[KS]IA[A-Z0-9]{16})\b"
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
)


def scrub(text: str) -> str:
    """Hide a URL's user, password and signature, and tokens of well-known forms."""
    text = _URL_USER.sub(f"{HIDDEN}@", text)
    return _KNOWN_TOKEN.sub(HIDDEN, _URL_QUERY.sub(rf"\1{HIDDEN}", text))


def is_secret(key: str) -> bool:
    words = "_".join(_WORDS.findall(key)).lower()
    return bool(_SECRET.search(words)) and not _HARMLESS.search(words)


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
    says_nothing = value is None or isinstance(value, bool) or _is_reference(value)
    return HIDDEN if is_secret(key) and not says_nothing else redact(value)


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"\$\{oc\.env:\w+\}", value) is not None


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
