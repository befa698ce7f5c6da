"""`manifest.json`: what a checkpoint holds and where, sealed with a hash of its own bytes."""

import functools
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import xxhash
from pydantic import Field, TypeAdapter, ValidationError

from truestep.checkpoint.storage import CorruptCheckpointError
from truestep.errors import CheckpointError

FORMAT = 1
MANIFEST = "manifest.json"
MAX_BYTES = 128 << 20
MAX_DEPTH = 100
WEIGHT_SECTIONS = ("model", "average")
TENSOR_FILE = r"(frozen|weights|state)-[0-9]{5,9}-[0-9a-f]{16}\.safetensors"

Mode = Literal["min", "max"]
Count = Annotated[int, Field(strict=True, ge=0, lt=2**62)]
Extent = Annotated[tuple[Count, ...], Field(max_length=64)]

_SEAL = re.compile(rb'\{"xxh3": "([0-9a-f]{16})",\n')


@dataclass(frozen=True)
class File:
    name: Annotated[str, Field(pattern=f"^{TENSOR_FILE}$")]
    size: Count
    xxh3: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]

    @property
    def shared(self) -> bool:
        """Whether it lies in the run's `frozen` folder, and not in the checkpoint's own."""
        return self.name.startswith("frozen-")

    def path(self, folder: str) -> str:
        """Where it is, given its checkpoint's folder."""
        if self.shared:
            folder = "".join(folder.rpartition("/")[:2]) + "frozen"
        return f"{folder}/{self.name}"


class Box(NamedTuple):
    file: str
    offset: Extent
    size: Extent


@dataclass(frozen=True)
class Layout:
    """How tensors of one shape are cut up. Sharing these keeps a manifest small on many ranks."""

    shape: Extent
    boxes: list[Box]

    def is_complete(self) -> bool:
        """Whether the boxes hold each element exactly once.

        Give each slice of each dimension a random width. The boxes' volumes then add up to the
        tensor's only if they tile it, which takes one pass where comparing pairs takes n * n.
        """
        origin = (0,) * len(self.shape)
        if any(not len(box.offset) == len(box.size) == len(origin) for box in self.boxes):
            return False
        return sum(_volume(b.offset, b.size) for b in self.boxes) == _volume(origin, self.shape)


@dataclass(frozen=True)
class Manifest:
    step: Count
    kind: Literal["full", "weights"]
    score: Annotated[float, Field(strict=True, allow_inf_nan=False)] | None
    mode: Mode
    files: dict[str, File]
    layouts: list[Layout]
    tensors: dict[str, tuple[str, Count]]
    """Each tensor's dtype, and the index of its layout."""
    state: dict[str, Any]
    """The saved tree, as `tree.py` encodes it."""

    def weights_alone(self) -> "Manifest":
        """The same checkpoint without what only resuming needs."""
        files = {key: f for key, f in self.files.items() if not f.name.startswith("state-")}
        kept = [i for i, at in enumerate(self.layouts) if all(b.file in files for b in at.boxes)]
        moved = {old: new for new, old in enumerate(kept)}
        state = {key: self.state[key] for key in WEIGHT_SECTIONS if key in self.state}
        if "loop" in self.state and '"$tensor"' not in json.dumps(self.state["loop"]):
            state["loop"] = self.state["loop"]
        return replace(
            self,
            kind="weights",
            files=files,
            layouts=[self.layouts[index] for index in kept],
            tensors={n: (d, moved[i]) for n, (d, i) in self.tensors.items() if i in moved},
            state=state,
        )


def dump(manifest: Manifest) -> bytes:
    encode = json.JSONEncoder(allow_nan=False, separators=(",", ":"), default=vars).encode
    fields = {"format": FORMAT, **vars(manifest)}
    body = ",\n".join(f'"{key}": {encode(value)}' for key, value in fields.items()) + "}\n"
    data = seal(body.encode())
    if len(data) > MAX_BYTES:
        raise CheckpointError(
            f"The run's plain state needs a manifest of over {MAX_BYTES >> 20} MiB. "
            "Keep long lists in tensors or NumPy arrays."
        )
    return data


def seal(body: bytes) -> bytes:
    return b'{"xxh3": "%s",\n%s' % (xxhash.xxh3_64_hexdigest(body).encode(), body)


def parse(data: bytes, where: str) -> Manifest:
    """Check everything that can be checked without opening the tensors' files."""
    sealed = _SEAL.match(data)
    if sealed and sealed[1].decode() != xxhash.xxh3_64_hexdigest(data[sealed.end() :]):
        raise CorruptCheckpointError(f"{where} does not match its hash")
    try:
        fields = json.loads(data, parse_constant=int)  # int() refuses NaN and Infinity.
    except RecursionError:
        raise CorruptCheckpointError(f"{where} is nested more than {MAX_DEPTH} deep") from None
    except ValueError as error:
        raise CorruptCheckpointError(f"{where} is not JSON ({error})") from None
    version = fields.get("format") if isinstance(fields, dict) else None
    if type(version) is int and version > FORMAT:
        raise CheckpointError(
            f"{where} has format version {version}, and this release reads up to {FORMAT}. "
            "Upgrade truestep."
        )
    if not sealed or version != FORMAT:
        raise CorruptCheckpointError(f"{where} does not start with its hash and format version")
    try:
        manifest = _schema().validate_python(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise CorruptCheckpointError(f"{where} has a bad {place!a:.80}: {fault['msg']}") from None
    for problem in _problems(manifest):
        raise CorruptCheckpointError(f"{where} {problem}")
    return manifest


def _problems(manifest: Manifest) -> Iterator[str]:
    if _is_too_deep(manifest.state):
        yield f"is nested more than {MAX_DEPTH} deep"
    for layout in manifest.layouts:
        for box in layout.boxes:
            if box.file not in manifest.files:
                yield f"does not list the file {box.file!a:.80}"
            elif math.prod(box.size) > manifest.files[box.file].size:
                yield "has a tensor that is larger than its file"
    complete = [layout.is_complete() for layout in manifest.layouts]
    for name, (_, index) in manifest.tensors.items():
        if index >= len(complete) or not complete[index]:
            yield f"does not hold each element of {name!a:.80} once"


def _is_too_deep(state: object) -> bool:
    level = [state]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in _children(node)]
    return bool(level)


def _children(node: object) -> Iterable[object]:
    return node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()


def _volume(offset: tuple[int, ...], size: tuple[int, ...]) -> int:
    spans = enumerate(zip(offset, size, strict=True))
    return math.prod(_mark(dim, start + n) - _mark(dim, start) for dim, (start, n) in spans)


def _mark(dim: int, index: int) -> int:
    return xxhash.xxh3_64_intdigest(index.to_bytes(8), seed=dim)


@functools.cache
def _schema() -> TypeAdapter[Manifest]:
    return TypeAdapter(Manifest)
