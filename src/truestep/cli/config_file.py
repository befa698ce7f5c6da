"""A config file as plain values: read, overridden and interpolated."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from truestep.cli.yaml_text import MOST_BYTES, MOST_LEVELS, MOST_VALUES, parse_yaml
from truestep.errors import UsageError
from truestep.utils.credentials import is_secret
from truestep.utils.filesystems import locate

MOST_REFERENCES = 2_000

_OVERRIDE = re.compile(r"([\w-]+(?:\.[\w-]+)*)=(.*)", re.DOTALL)
_REFERENCE = re.compile(r"(?<!\\)\$\{\s*(\.*)([\w.\[\]-]+)\s*\}")
_FROM_ENVIRONMENT = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w+)")


@dataclass(frozen=True)
class ConfigFile:
    values: dict[str, Any]
    secrets: dict[str, str]
    """The name of the environment variable that each secret came from, by its value."""

    def for_saving(self, value: Any) -> Any:
        """`value` as a config file would have it, with each secret read from its variable again."""
        if isinstance(value, dict):
            return {key: self.for_saving(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self.for_saving(inner) for inner in value]
        if not isinstance(value, str):
            return value
        return self.without_secrets(re.sub(r"(\\*)\$\{", r"\1\1\\${", value))

    def without_secrets(self, text: str) -> str:
        if not self.secrets:
            return text
        longest_first = "|".join(map(re.escape, sorted(self.secrets, key=len, reverse=True)))
        return re.sub(longest_first, lambda found: f"${{oc.env:{self.secrets[found[0]]}}}", text)


def read_yaml(path: str) -> dict[str, Any]:
    system, inner = locate(path)
    try:
        with system.open(inner, "rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise UsageError(f"{path} is over {MOST_BYTES:,} bytes, too large for a config file.")
        values = parse_yaml(content.decode("utf-8-sig"), path)
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist. Give the path of a YAML config file.") from None
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror or error}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
    if not isinstance(values, dict):
        raise UsageError(f"{path} should hold settings, starting with a line such as 'recipe: lm'.")
    return values


def is_override(argument: str) -> bool:
    return _OVERRIDE.fullmatch(argument) is not None


def resolve(values: dict[str, Any], overrides: Sequence[str] = ()) -> ConfigFile:
    """Apply `key=value` overrides, then fill in every `${...}`."""
    for override in overrides:
        values = _replaced(values, *_parse_override(override))
    secrets = _follow_references(values)
    try:
        config = OmegaConf.create(values)
        resolved: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        cause = ConfigFile({}, secrets).without_secrets(str(error).splitlines()[0])
        raise UsageError(f"{error.full_key or 'config'}: {cause}") from None
    except RecursionError:
        raise UsageError("The config's ${...} references lead in a circle.") from None
    return ConfigFile(resolved, secrets)


def _parse_override(override: str) -> tuple[list[str], Any]:
    form = _OVERRIDE.fullmatch(override)
    if form is None:
        raise UsageError(f"{override!r} is not an override. Write it as trainer.max_steps=100.")
    path, text = form[1].split("."), form[2]
    if len(path) > MOST_LEVELS:
        raise UsageError(f"{override:.60}: nested more than {MOST_LEVELS} levels deep.")
    # Unless it is quoted or bracketed, text such as `ROMEO: #1` or `*.txt` is meant as it stands.
    if text.startswith(("[", "{", "'", '"')) or re.fullmatch(r"([\w.+-]*\w|~)?", text):
        return path, parse_yaml(text, override[:60])
    return path, text


def _replaced(values: Any, path: list[str], new: Any, above: str = "") -> Any:
    """A copy with one value changed, so that an alias of the old value keeps it."""
    if not path:
        return new
    key, rest = path[0], path[1:]
    if isinstance(values, list):
        if not key.isdecimal() or int(key) >= len(values):
            raise UsageError(f"{above[:-1]} is a list of {len(values)}, with no item {key!r}.")
        return [
            _replaced(item, rest, new, f"{above}{key}.") if index == int(key) else item
            for index, item in enumerate(values)
        ]
    if isinstance(values, str):
        values = {"name": values}  # `schedule: cosine` is short for `schedule: {name: cosine}`.
    if not isinstance(values, dict | None):
        raise UsageError(f"{above[:-1]} is {values!r:.60}, not a section that could hold {key!r}.")
    section = values or {}
    return {**section, key: _replaced(section.get(key), rest, new, f"{above}{key}.")}


def _follow_references(root: dict[str, Any]) -> dict[str, str]:
    """Walk the config as interpolation will, to bound the work and to find the secrets."""
    secrets: dict[str, str] = {}
    references = values = 0
    pending: list[tuple[list[str], Any]] = [([], root)]
    while pending:
        place, value = pending.pop()
        values += 1
        if isinstance(value, dict | list):
            pending += [([*place, key], inner) for key, inner in _entries(value).items()]
        elif isinstance(value, str):
            values += len(value) // 100
            for name in _FROM_ENVIRONMENT.findall(value):
                if os.environ.get(name) and (is_secret(name) or is_secret(place[-1])):
                    secrets[os.environ[name]] = name
            for dots, path in _REFERENCE.findall(value):
                target = (place[: -len(dots)] if dots else []) + re.findall(r"[\w-]+", path)
                pending.append((target, _at(root, target)))
                references += 1
        if references > MOST_REFERENCES or values > 2 * MOST_VALUES:
            raise UsageError(
                f"{'.'.join(place):.100}: its ${{...}} references lead in a circle, or the config "
                f"expands to more than {MOST_REFERENCES:,} of them."
            )
    return secrets


def _entries(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        value = dict(enumerate(value))
    return {str(key): inner for key, inner in value.items()} if isinstance(value, dict) else {}


def _at(value: Any, path: list[str]) -> Any:
    for key in path:
        value = _entries(value).get(key)
    return value
