import json
import math
import os
from collections import Counter, OrderedDict, deque
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import xxhash
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoint.support import edit_manifest, file_of, opened, save_steps, with_hash
from truestep import CheckpointError, UsageError
from truestep.checkpoint import manifest
from truestep.checkpoint.load import open_checkpoint, read_tensors
from truestep.checkpoint.manifest import Layout, SavedShard
from truestep.checkpoint.serialization import Flattened, check_storable, decode
from truestep.checkpoint.tensor_file import DTYPES, bytes_of

quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


def round_trip(tree):
    with opened() as checkpoints:
        checkpoints.save(1, tree)
    return read_tensors(open_checkpoint("run").tree)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_comes_back_bit_for_bit_and_opens_in_the_plain_library():
    bits = torch.randint(2, (3, 48), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    model = {name: bits.clone().view(dtype) for name, dtype in DTYPES.items()}
    model["odd"] = torch.ones(3, dtype=torch.bool)
    loaded = round_trip({"model": model})["model"]
    plain = safetensors.torch.load_file(file_of(1, "weights"))
    for name, tensor in model.items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
        assert bytes_of(loaded[name]) == bytes_of(plain[name]) == bytes_of(tensor)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_awkward_tensors():
    grid = torch.arange(24.0).view(4, 6)
    repeats = torch.sparse_coo_tensor([[2, 0, 2]], [1.0, 2.0, 3.0], (5,))
    tensors = {
        "scalar": torch.tensor(7.0),
        "empty": torch.empty(0, 3),
        "transposed": grid.T,
        "strided": grid[1:, ::2],
        "expanded": torch.ones(1).expand(5, 2),
        "conjugate": torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        "one element": grid[:1, 2],
        "negated": torch.tensor([1 + 2j, 3j]).conj().imag,
        "channels last": grid.view(1, 2, 3, 4).to(memory_format=torch.channels_last),
        "transposed uint16": grid.to(torch.uint16).T,
        "parameter": torch.nn.Parameter(grid.clone()),
        "sparse": repeats,
        "csr": grid.to_sparse_csr(),
    }
    loaded = round_trip({"optimizer": tensors})["optimizer"]
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert loaded["sparse"]._values().tolist() == [1.0, 2.0, 3.0]


def test_plain_state_keeps_its_types_in_strict_json():
    state = {
        "numbers": [math.inf, -math.inf, -0.0, 2**100, 1 + 2j, True, None],
        "keys": {0: "int", "0": "text", "#0": 1, "$tuple": 2, (1, "a"): 3, None: 4},
        "collections": [(1, (2,)), {3, 1}, frozenset("a"), Counter({30: 2}), deque([1], 5)],
        "torch": [torch.bfloat16, torch.qint8, torch.device("cuda:1"), torch.Size([2, 3])],
        "bytes": b"\x00\xff",
        "numpy": [np.float32(0.1), np.float64(0.1), np.int64(3), np.bool_(True), np.str_("a")],
    }
    arrays = [np.arange(6, dtype=">u4").reshape(2, 3).T, np.array(["ab"]), np.array(1), np.ones(0)]
    loaded = round_trip({"state": state, "arrays": arrays, "nan": math.nan})
    assert repr(loaded["state"]) == repr(state)
    assert repr(loaded["arrays"]) == repr(arrays)
    assert math.isnan(loaded["nan"])
    json.loads(file_of(1, "manifest").read_bytes(), parse_constant=pytest.fail)


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.binary()
words = st.text("$#a/:", max_size=3)
trees = st.recursive(
    plain | words,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(words | plain, inner),
    max_leaves=8,
)


@quick
@given(trees)
def test_any_plain_tree_comes_back(tree):
    text = json.dumps(Flattened({"state": tree}).state, allow_nan=False)
    assert repr(decode(json.loads(text), None)) == repr({"state": tree})


def test_paths_that_look_alike_stay_apart():
    values = iter(torch.arange(10.0))
    tree = {
        "model": {name: next(values) for name in ("a/b", "x:a", "__metadata__", "")},
        "x": OrderedDict({"a": {"b": next(values)}, "a/b": next(values), 0: next(values)}),
        "x:a": next(values),
    }
    assert round_trip(tree) == tree


@pytest.mark.parametrize("name", ["load", "torch.load", "torch.onnx", "torch.Tensor"])
def test_a_stored_dtype_can_name_nothing_but_a_dtype(name):
    save_steps([1])
    edit_manifest(1, lambda fields: fields["state"].update(extra={"$dtype": name}))
    with pytest.raises(CheckpointError, match="has unreadable state"):
        open_checkpoint("run")


def test_a_tied_tensor_is_stored_once():
    weight = torch.ones(4)
    loaded = round_trip({"callbacks": [weight], "model": {"embed": weight, "head": weight}})
    assert list(safetensors.torch.load_file(file_of(1, "weights"))) == ["embed"]
    assert len(list(file_of(1, "weights").parent.iterdir())) == 2
    assert torch.equal(loaded["model"]["head"], weight)


class Quantized(torch.Tensor):
    """A wrapper subclass as torchao's are: it has a shape and a dtype, but no memory."""

    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2, 2))

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def looped():
    values = []
    values.append(values)
    return values


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (Path(), "it is a PosixPath"),
        (np.array([None]), "NumPy value of type object"),
        (torch.empty(1, device="meta"), "meta tensor"),
        (looped(), "holds itself"),
        pytest.param(Quantized(), "tensor subclass Quantized", id="subclass"),
        pytest.param(torch.nn.UninitializedBuffer(), "UninitializedBuffer", id="lazy"),
    ],
)
def test_what_cannot_be_stored_is_refused_by_its_path(value, reason):
    with pytest.raises(UsageError, match=f"callbacks/Mine/1.* cannot be saved: .*{reason}"):
        check_storable({"callbacks": {"Mine": [0, value]}})


def test_the_deepest_state_that_is_saved_also_loads():
    tree = np.ones(1)
    with pytest.raises(UsageError, match="nested"):
        while True:
            check_storable({"deep": deque([tree])})
            tree = deque([tree])
    assert repr(round_trip({"deep": tree})) == repr({"deep": tree})


def test_the_hashes_are_as_documented():
    save_steps([200])
    first, rest = file_of(200, "manifest").read_bytes().split(b"\n", 1)
    fields = json.loads(first + rest)
    assert (fields["format"], fields["xxh3"]) == (1, xxhash.xxh3_64_hexdigest(rest))
    data = file_of(200, "weights").read_bytes()
    listed = fields["files"]["weights-00000"]
    assert (listed["size"], listed["xxh3"]) == (len(data), xxhash.xxh3_64_hexdigest(data))


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    run = tmp_path_factory.mktemp("valid")
    with opened(run) as checkpoints:
        extra = [(1,), np.ones(2), np.int8(1), torch.ones(2).to_sparse(), {1: b""}]
        checkpoints.save(1, {"model": {"w": torch.ones(2, 3)}, "extra": extra}, score=0.5)
    path = file_of(1, "manifest", run)
    return path, path.read_bytes()


def test_no_flipped_bit_or_cut_in_a_manifest_goes_unnoticed(valid):
    _, data = valid
    for at in range(len(data)):
        flipped = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        for changed in (flipped, data[:at]):
            with pytest.raises(manifest.CorruptCheckpointError):
                manifest.parse(changed, "manifest")


junk = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 4)
    | st.sampled_from([2**61, 10**30, 0.5, math.nan, "", "../x", "w", "|O", "float64", "$tensor"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=4,
)


def places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from places(node[key])


@settings(quick, max_examples=400)
@given(st.randoms(use_true_random=False), junk)
def test_a_manifest_with_any_content_loads_or_is_refused(valid, random, value):
    path, data = valid
    fields = json.loads(data)
    node, key = random.choice(list(places(fields)))
    node[key] = value
    path.write_bytes(with_hash(fields))
    try:
        checkpoint = open_checkpoint(path.parent)
        read_tensors(checkpoint.tree)
    except CheckpointError as error:
        assert len(str(error)) < 1000
    else:
        assert checkpoint.step == fields["step"]


@quick
@given(st.binary())
def test_any_bytes_are_refused(data):
    for candidate in (data, manifest.prepend_hash(data)):
        with pytest.raises(CheckpointError):
            manifest.parse(candidate, "manifest")


@pytest.mark.parametrize("depth", [manifest.MAX_DEPTH, 1_000_000])
def test_deep_nesting_is_refused(valid, depth):
    body = valid[1].split(b"\n", 1)[1]
    body = body.replace(b'"state": {', b'"state": {"x":' + b"[" * depth + b"]" * depth + b",")
    with pytest.raises(CheckpointError, match="nested more than 100 deep"):
        manifest.parse(manifest.prepend_hash(body), "manifest")


def test_a_huge_manifest_is_refused_unread():
    save_steps([1])
    os.truncate(file_of(1, "manifest"), 1 << 40)
    with pytest.raises(CheckpointError, match="larger than 128 MiB"):
        open_checkpoint("run")


@pytest.mark.parametrize("name", ["../../../outside.safetensors", "{cwd}/outside.safetensors"])
def test_a_manifest_cannot_name_a_file_elsewhere(name):
    save_steps([1])
    file_of(1, "weights").rename("outside.safetensors")
    edit_manifest(1, lambda m: m["files"]["weights-00000"].update(name=name.format(cwd=Path.cwd())))
    with pytest.raises(CheckpointError, match=r"bad 'files\.weights-00000\.name'"):
        open_checkpoint("run")


@pytest.mark.parametrize("pattern", ["*/weights*", "*/manifest.json", "frozen", "step_*"])
def test_links_out_of_the_run_are_not_followed(pattern):
    save_steps([1])
    (path,) = Path("run/checkpoints").glob(pattern)
    path.symlink_to(path.rename("outside").resolve())
    with pytest.raises(CheckpointError, match="is a link"):
        open_checkpoint("run")


def test_a_pipe_in_place_of_a_file_does_not_hang():
    save_steps([1])
    (path := file_of(1, "manifest")).unlink()
    os.mkfifo(path)
    with pytest.raises(CheckpointError, match="is not a file"):
        open_checkpoint("run")


pairs = st.tuples(st.integers(0, 2), st.integers(0, 2))


@settings(quick, max_examples=300)
@given(st.lists(st.tuples(pairs, pairs), max_size=4))
def test_completeness_agrees_with_counting(spans):
    counts = np.zeros((4, 4), int)
    for (row, column), (rows, columns) in spans:
        counts[row : row + rows, column : column + columns] += 1
    once = (counts[:2, :2] == 1).all() and counts.sum() == 4
    assert Layout((2, 2), [SavedShard("", *span) for span in spans]).is_complete() == once


def test_an_overlap_does_not_make_up_for_a_gap():
    assert not Layout(
        (4,), [SavedShard("a", (0,), (2,)), SavedShard("b", (1,), (2,))]
    ).is_complete()
