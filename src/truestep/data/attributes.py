"""Looks inside a data set's attributes: for the data it holds, and for what hooks change."""

import ast
import dataclasses
import inspect
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from truestep.data.readers import is_hugging_face

_MIN_DATA_LENGTH = 16
"""A shorter list, dict or array is taken for a setting, unless the data set is that short too."""
_MAX_SAVED_TEXT = 24
"""Longer text could be an access token, so it is never copied into a checkpoint."""


def find_data(data: Any) -> Iterator[tuple[str, Any]]:
    """Each array, table and long list in a data set, with its name, such as `.tensors[1]`.

    Single values and short containers are skipped, because settings such as a rank, a folder or
    a config object may differ between two runs on the same data.
    """
    pending, seen = [("", data, _MIN_DATA_LENGTH)], set()
    while pending:
        name, value, min_length = pending.pop()
        if _is_data(value, min_length) or (value is data and type(data) in (list, tuple, dict)):
            yield name, value
        elif id(value) not in seen:
            seen.add(id(value))
            if _is_dataset(value):
                with suppress(Exception):  # A stream may have no length.
                    min_length = max(1, min(len(value), _MIN_DATA_LENGTH))
            for suffix, child in _children(value):
                # A transform or a tokenizer holds no samples, but may hold caches.
                if not callable(child) or _is_dataset(child):
                    # All parts after the tenth share one name, to keep the fingerprint small.
                    suffix = re.sub(r"^\[\d\d+\]$", "[10:]", suffix)
                    pending.append((name + suffix, child, min_length))


class HookEdits:
    """Records the attributes that hooks change between epochs, so that a resume can set them too.

    Reading samples can change attributes as well. An attribute that was ever seen to change
    between a snapshot and `ignore_changes` is taken to be one of those, and is not recorded.
    """

    def __init__(self, data: Any, collate: Any) -> None:
        self._roots = {"data": data, "collate": collate}
        self._snapshot: dict[tuple[str, str], Any] = {}
        self._changed_by_reads: set[tuple[str, str]] = set()
        self.changes: dict[str, dict[str, str]] = {}
        """For each changed object, the `_describe` of each changed attribute."""

    def update(self) -> bool:
        """Compare the attributes with the last snapshot. Returns whether a change was recorded."""
        changed = self.take_snapshot()
        # Forget changes inside objects that have since been removed.
        owners = {owner for owner, _ in self._snapshot}
        self.changes = {name: dict(each) for name, each in self.changes.items() if name in owners}
        for owner, key in changed - self._changed_by_reads:
            self.changes.setdefault(owner, {})[key] = _describe(self._snapshot[owner, key])
        return bool(changed - self._changed_by_reads)

    def ignore_changes(self) -> None:
        """Call this after reading samples: no hook made the changes since the last snapshot."""
        self._changed_by_reads |= self.take_snapshot()

    def take_snapshot(self) -> set[tuple[str, str]]:
        """Note every attribute's value, and return the object and key of those that changed."""
        old, self._snapshot = self._snapshot, {}
        for name, owner in self._owners():
            for key, value in _attributes(owner).items():
                self._snapshot[name, key] = _literal(value) or value
        return {key for key, value in self._snapshot.items() if not _same(value, old.get(key))}

    def apply(self) -> None:
        """Set those of the changed attributes that are plain values."""
        for name, owner in list(self._owners()):
            for key, text in self.changes.get(name, {}).items():
                if not text.startswith("<") and not isinstance(owner, list | tuple):
                    attributes = owner if isinstance(owner, dict) else vars(owner)
                    attributes[key] = ast.literal_eval(text)
        self.take_snapshot()

    def has_objects(self) -> bool:
        """Whether a change is not a plain value, so that `apply` cannot make it."""
        return any(text[0] == "<" for each in self.changes.values() for text in each.values())

    def names(self, only_missing: bool = False) -> list[str]:
        """The changed attributes, or only those that now have another value or type."""
        names = []
        for owner, changes in self.changes.items():
            for key, text in changes.items():
                if not only_missing or text != _describe(self._snapshot.get((owner, key))):
                    names.append(f"{owner}.{key}")
        return sorted(names)

    def _owners(self) -> Iterator[tuple[str, Any]]:
        """The data set, the collate, and every object and small container in them, by name."""
        pending, seen = list(self._roots.items()), set()
        while pending:
            name, value = pending.pop()
            if id(value) not in seen and not _is_data(value, _MIN_DATA_LENGTH):
                seen.add(id(value))
                yield name, value
                children = [each for each in _children(value) if not _literal(each[1])]
                pending += [(name + suffix, child) for suffix, child in children]


class _Literal(str):
    """The `repr` of a value that `ast.literal_eval` can rebuild."""


def _literal(value: Any) -> _Literal | None:
    if isinstance(value, np.number):
        value = value.item()
    is_short_list = type(value) in (list, tuple) and len(value) < _MIN_DATA_LENGTH
    for item in value if is_short_list else [value]:
        is_short_text = type(item) is str and len(item) <= _MAX_SAVED_TEXT
        is_finite = type(item) is float and math.isfinite(item)
        if not (item is None or type(item) in (bool, int) or is_finite or is_short_text):
            return None
    return _Literal(repr(value))


def _describe(value: Any) -> str:
    """A plain value's `repr`. Of anything else only the type, as `<Resize>`."""
    return str(value) if isinstance(value, _Literal) else f"<{type(value).__name__}>"


def _same(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, str) and isinstance(other, str) and one == other)


def _attributes(value: Any) -> dict[str, Any]:
    if isinstance(value, list | tuple):
        return {str(index): item for index, item in enumerate(value)}
    attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    # Copied first, since training may add to it while the hashing thread is here.
    return {key: item for key, item in list(attributes.items()) if isinstance(key, str)}


def _is_dataset(value: Any) -> bool:
    if isinstance(value, torch.nn.Module | torch.Tensor | np.ndarray | Mapping):
        return False
    is_iterable = hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")
    return is_iterable and hasattr(value, "__dict__")


def _is_data(value: Any, min_length: int) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return (value.size if isinstance(value, np.ndarray) else value.numel()) >= min_length
    if isinstance(value, str | bytes):
        return len(value) > 4096  # Longer than any path: a corpus.
    if isinstance(value, dict):
        # A config has values of many types, and a table of samples has values of one.
        types = set(map(type, itertools.islice(value.values(), 256)))
        return len(value) >= min_length and (len(types) == 1 or len(value) > 256)
    if isinstance(value, list | tuple):
        # The parts of a ConcatDataset are searched one by one, unless there are very many.
        holds_parts = 0 < len(value) <= 1024 and _is_dataset(next(iter(value)))
        return len(value) >= min_length and not holds_parts
    is_table = hasattr(type(value), "iloc") or hasattr(type(value), "combine_chunks")
    return is_table or is_hugging_face(value)


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    """The values inside a container or an object that could be part of a data set."""
    for key, child in _attributes(value).items():
        if inspect.isroutine(child) or inspect.isclass(child) or inspect.ismodule(child):
            continue
        if isinstance(child, torch.nn.Module) and next(child.parameters(), None) is not None:
            continue  # A model, whose state is not the data set's.
        is_container = isinstance(child, list | tuple | dict) or dataclasses.is_dataclass(child)
        # Of other objects, only the user's own helpers: not a logger, a file or the trainer.
        is_helper = type(child).__module__ == type(value).__module__ != "builtins"
        is_data = _is_dataset(child) or _is_data(child, 1)
        if is_container or is_helper or is_data or callable(child):
            yield f"[{key}]" if isinstance(value, list | tuple | dict) else f".{key}", child
