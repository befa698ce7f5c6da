"""A tree of state as strict JSON and a flat set of named tensors, and back.

What JSON has stays as it is. Anything else is an object with one key, such as `{"$tuple": [1]}`.
"""

import base64
import json
import math
import re
from collections import Counter, deque
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from truestep.checkpoint.lazy_tensor import LazyTensor, Sparse
from truestep.checkpoint.manifest import MAX_DEPTH, WEIGHT_SECTIONS
from truestep.checkpoint.tensor_file import DTYPE_NAMES
from truestep.distributed.shards import LocalShards, TensorOrShards
from truestep.errors import UsageError

Path = tuple[str, ...]

_SPARSE = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}
_SPARSE_NAMES = {layout: name for name, layout in _SPARSE.items()}
_RESERVED = re.compile("[%/:@]")
# A level of the tree takes up to three levels of JSON.
_MAX_LEVELS = MAX_DEPTH // 3 - 1


class Leaf(NamedTuple):
    value: TensorOrShards
    path: Path
    steady: bool
    """Only the update changes it, and it is equal on all ranks that hold it."""


class Flattened:
    """The JSON of a tree, which shares nothing with it, and the tensors that the JSON names."""

    def __init__(self, tree: Mapping[str, Any]) -> None:
        self.leaves: dict[str, Leaf] = {}
        self._names: dict[int, str] = {}
        model = tree.get("model", {})
        # Not frozen parameters: a forward pass may move those, as it does a momentum teacher.
        self._trained = {
            k for k, v in model.items() if isinstance(v, torch.nn.Parameter) and v.requires_grad
        }
        # A tensor is named by its first path, which must be a weight's if it has one.
        weights = {key: tree[key] for key in WEIGHT_SECTIONS if key in tree}
        self.state = self._encode_dict({**weights, **tree}, ())

    def _encode(self, value: Any, path: Path) -> Any:
        if len(path) > _MAX_LEVELS:
            raise _refusal(path[:6], f"it is nested over {_MAX_LEVELS} deep, or holds itself")
        if isinstance(value, TensorOrShards):
            return self._encode_tensor(value, path)
        if isinstance(value, np.ndarray | np.generic):
            return self._encode_numpy(value, path)
        if value is None or isinstance(value, str | int):
            return value
        if isinstance(value, float):
            return value if math.isfinite(value) else {"$float": str(float(value))}
        if isinstance(value, Mapping):
            items = self._encode_dict(value, path)
            return {"$counter": items} if isinstance(value, Counter) else items
        if isinstance(value, list | tuple | set | frozenset | deque):
            return self._encode_collection(value, path)
        if isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, complex):
            return {"$complex": str(value)}
        raise _refusal(path, f"it is a {type(value).__qualname__}")

    def _encode_dict(self, mapping: Mapping[Any, Any], path: Path) -> dict[str, Any]:
        items = {}
        for key, value in mapping.items():
            if type(key) is not str or key.startswith(("$", "#")):
                if isinstance(key, Tensor):
                    raise _refusal(path, "one of its keys is a tensor")
                key = "#" + json.dumps(self._encode(key, path))
            items[key] = self._encode(value, (*path, key))
        return items

    def _encode_collection(self, values: Any, path: Path) -> Any:
        items = [self._encode(value, (*path, f"#{i}")) for i, value in enumerate(values)]
        if isinstance(values, list):
            return items
        if isinstance(values, tuple):
            return {"$tuple": items}
        if isinstance(values, deque):
            return {"$deque": [items, values.maxlen]}
        # A set's order differs from one process to the next.
        return {"$set" if isinstance(values, set) else "$frozenset": sorted(items, key=repr)}

    def _encode_numpy(self, value: Any, path: Path) -> Any:
        if value.dtype.kind not in "biufcmMSU":
            raise _refusal(path, f"it is a NumPy value of type {value.dtype}")
        if isinstance(value, np.generic):
            data = np.asarray(value)
            return {"$scalar": [data.dtype.str, data.tobytes().hex()]}
        memory = torch.from_numpy(value.flatten().view(np.uint8))
        return {"$array": [value.dtype.str, value.shape, self._add(memory, path, steady=False)]}

    def _encode_tensor(self, value: TensorOrShards, path: Path) -> Any:
        if value.dtype not in DTYPE_NAMES:
            raise _refusal(path, f"it is a tensor of type {value.dtype}")
        if isinstance(value, Tensor) and (value.is_meta or value.is_nested):
            raise _refusal(path, f"it is a {'meta' if value.is_meta else 'nested'} tensor")
        if isinstance(value, LocalShards) or value.layout == torch.strided:
            weight = path[0] in WEIGHT_SECTIONS and path[-1] in self._trained
            return self._add(value, path, steady=weight or path[0] == "optimizer")
        if value.layout not in _SPARSE_NAMES:
            raise _refusal(path, f"it is a tensor with layout {value.layout}")
        # Coalescing would change the order of later sums, and with it their rounding.
        sparse = value.detach().to_sparse_coo()
        indices = self._add(sparse._indices(), (*path, "indices"), steady=False)
        values = self._add(sparse._values(), (*path, "values"), steady=False)
        layout = _SPARSE_NAMES[value.layout]
        return {"$sparse": [indices, values, list(value.shape), layout, sparse.is_coalesced()]}

    def _add(self, value: TensorOrShards, path: Path, *, steady: bool) -> dict[str, str]:
        if id(value) not in self._names:
            self._names[id(value)] = name = _name(path)
            self.leaves[name] = Leaf(value, path, steady)
        return {"$tensor": self._names[id(value)]}


def check_storable(tree: Mapping[str, Any]) -> None:
    """Refuse, by its path, anything that a checkpoint cannot hold."""
    Flattened(tree)


def merge(first: Any, second: Any) -> Any:
    """Join two ranks' JSON by key. Where both have a value, the first's counts."""
    if not _is_dict(first) or not _is_dict(second):
        return first
    return first | {k: merge(first[k], v) if k in first else v for k, v in second.items()}


def decode(node: Any, tensor: Callable[[str], LazyTensor]) -> Any:
    """The tree that was flattened, with a `LazyTensor` for each tensor."""
    if isinstance(node, list):
        return [decode(item, tensor) for item in node]
    if not isinstance(node, dict):
        return node
    if _is_dict(node):
        keys = (decode(json.loads(k[1:]), tensor) if k.startswith("#") else k for k in node)
        return {key: decode(item, tensor) for key, item in zip(keys, node.values(), strict=True)}
    ((tag, content),) = node.items()
    return tensor(content) if tag == "$tensor" else _DECODERS[tag](decode(content, tensor))


def _name(path: Path) -> str:
    if _RESERVED.search("".join(path)):
        path = tuple(_RESERVED.sub(lambda mark: f"%{ord(mark[0]):X}", part) for part in path)
    name = "/".join(path[1:])
    return name if path[0] == "model" and name != "__metadata__" else f"{path[0]}:{name}"


def _is_dict(node: Any) -> bool:
    return isinstance(node, dict) and not next(iter(node), "").startswith("$")


def _decode_scalar(dtype: str, data: str) -> Any:
    return np.frombuffer(bytes.fromhex(data), np.dtype(dtype))[0]


def _decode_array(dtype: str, shape: list[int], memory: LazyTensor) -> Any:
    return np.frombuffer(memory.read().numpy().data, np.dtype(dtype)).reshape(shape)


def _decode_sparse(
    indices: LazyTensor, values: LazyTensor, shape: list[int], layout: str, coalesced: bool
) -> LazyTensor:
    if not isinstance(indices, LazyTensor) or not isinstance(values, LazyTensor):
        raise TypeError("a sparse tensor's parts must be tensors")
    return Sparse(indices, values, tuple(shape), _SPARSE[layout], coalesced)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    "$float": float,
    "$complex": complex,
    "$bytes": base64.b64decode,
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$counter": Counter,
    "$deque": lambda content: deque(*content),
    "$scalar": lambda content: _decode_scalar(*content),
    "$array": lambda content: _decode_array(*content),
    "$sparse": lambda content: _decode_sparse(*content),
}


def _refusal(path: Path, reason: str) -> UsageError:
    place = "/".join(part.removeprefix("#") for part in path)
    return UsageError(
        f"{place} cannot be saved: {reason}. A checkpoint holds no pickle, only tensors, NumPy "
        "arrays, numbers, text and bytes, in dicts, lists, tuples and sets. Convert it in "
        "state_dict() and back in load_state_dict()."
    )
