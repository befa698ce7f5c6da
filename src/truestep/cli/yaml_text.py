"""YAML as people type it, within limits that keep a wrong file from costing time or memory."""

import re
from typing import Any

import yaml

from truestep.errors import UsageError

MOST_BYTES = 1_000_000
MOST_LEVELS = 32
MOST_VALUES = 50_000

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9]+(_[0-9]+)*"
# In YAML 1.1, 3e-4 is text, 010 is eight, 1:30 is ninety and 2024-01-01 is a date.
_SCALARS = {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"true|True|TRUE|false|False|FALSE|yes|Yes|YES|no|No|NO|on|On|ON|off|Off|OFF",
    "int": r"[-+]?(0|[1-9][0-9]{0,30}(_[0-9]{1,30}){0,10})",
    "float": rf"[-+]?(({_DIGITS}\.({_DIGITS})?|\.{_DIGITS})([eE][-+]?[0-9]+)?"
    rf"|{_DIGITS}[eE][-+]?[0-9]+|\.inf)",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(_TAG + kind, re.compile(rf"(?:{form})\Z")) for kind, form in _SCALARS.items()]
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._level = 0
        self._values = 0
        self._extent: dict[Any, tuple[int, int]] = {}  # A node's values and levels.

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Count as the file is read, and count an alias as all that it stands for."""
        mark, before = self.peek_event().start_mark, self._values  # type: ignore[no-untyped-call]
        is_alias = self.check_event(yaml.AliasEvent)
        self._level += 1
        self._check_levels(self._level, mark)
        node: Any = super().compose_node(parent, index)
        self._level -= 1
        if not is_alias:
            levels = 1 + max((self._extent[child][1] for child in _children(node)), default=0)
            self._extent[node] = (self._values - before + 1, levels)
            _check_keys(node)
        elif node not in self._extent:
            raise _fault("an alias is used inside its own anchor", mark)
        values, levels = self._extent[node]
        self._values = before + values
        self._check_levels(self._level + levels, mark)
        if self._values > MOST_VALUES:
            raise _fault(f"more than {MOST_VALUES:,} values, with aliases written out", mark)
        return node

    def _check_levels(self, levels: int, mark: Any) -> None:
        if levels > MOST_LEVELS:
            raise _fault(f"nested more than {MOST_LEVELS} levels deep", mark)


def parse_yaml(text: str, name: str) -> Any:
    """The value of a document. `name` says in messages where it came from."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        assert mark is not None
        cause = f"{error.problem}"
        if "'\\t'" in cause:
            cause = "a tab, which YAML does not allow. Use spaces"
        elif error.context and error.context_mark:
            cause += f" ({error.context}, from line {error.context_mark.line + 1})"
        elif "mapping values" in cause:
            cause += ". Check the indentation, and that the line above has a space after its colon"
        raise UsageError(f"{name}, line {mark.line + 1}: {cause}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{name} is not YAML: {str(error).splitlines()[0]}") from None


def _children(node: Any) -> list[Any]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _check_keys(node: Any) -> None:
    """PyYAML would let the last of two equal keys win without a word."""
    lines: dict[str, int] = {}
    for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
        if not isinstance(key, yaml.ScalarNode):
            raise _fault("a key should be a name", key.start_mark)
        if key.value in lines:
            raise _fault(f"{key.value!r} is already set on line {lines[key.value]}", key.start_mark)
        lines[key.value] = key.start_mark.line + 1


def _fault(cause: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=cause, problem_mark=mark)
