import json
import math
from itertools import pairwise
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoint.support import edit_manifest, file_of, flip, opened, state_at, world
from truestep import CheckpointError, UsageError
from truestep.checkpoint import catalog, lazy_tensor, plan
from truestep.checkpoint.load import open_checkpoint, read_tensors
from truestep.checkpoint.plan import Sharding, TensorSpec
from truestep.checkpoint.storage import LocalStorage
from truestep.distributed.shards import LocalShards

GRID = torch.arange(35.0).view(5, 7)


def flat_parts(tensor, cuts):
    flat, shape = tensor.view(-1), tuple(tensor.shape)
    ends = [0, *sorted(cut % (len(flat) + 1) for cut in cuts), len(flat)]
    return [LocalShards.of_flat(flat[start:end], start, shape) for start, end in pairwise(ends)]


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 4), max_size=3), *[st.lists(st.integers(0, 64), max_size=3)] * 2)
def test_any_cut_loads_into_any_other(shape, saved_cuts, loaded_cuts):
    tensor = torch.arange(1.0, math.prod(shape) + 1).view(shape)
    shards = [box for part in flat_parts(tensor, saved_cuts) for box in part.shards]
    with opened("memory://layouts") as checkpoints:
        checkpoints.save(1, {"model": {"w": LocalShards(tuple(shape), tensor.dtype, shards)}})
        saved = checkpoints.latest().tree["model"]["w"]
    target = torch.zeros(shape)
    for part in flat_parts(target, loaded_cuts):
        saved.read_into(part)
    assert torch.equal(target, tensor)
    assert torch.equal(saved.read(), tensor)


def distribute(tensor, dim):
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    return distribute_tensor(
        tensor, DeviceMesh.from_group(world().process_group, "cpu"), [Shard(dim)]
    )


def save_sharded():
    rank = world().rank
    model = {"rows": distribute(GRID, 0), "columns": distribute(GRID, 1)}
    model |= {"tiny": distribute(torch.ones(1), 0), f"stage{rank}": torch.tensor(rank)}
    own = {"plain": rank, "tensor": torch.full((rank + 1,), rank), "by rank": {rank: "here"}}
    with opened() as checkpoints:
        checkpoints.save(1, {"model": model, "own": own})


def load_sharded():
    like = {"rows": distribute(GRID * 0, 1), "columns": distribute(GRID * 0, 0)}
    with opened() as checkpoints:
        loaded = read_tensors(checkpoints.latest().tree["model"], like)
    return all(loaded[n] is like[n] and torch.equal(like[n].full_tensor(), GRID) for n in like)


def test_ranks_merge_their_trees_and_another_layout_loads_them(ranks):
    ranks(3, save_sharded)
    tree = read_tensors(open_checkpoint("run").tree)
    stages = {f"stage{rank}": torch.tensor(rank) for rank in range(3)}
    expected = {"rows": GRID, "columns": GRID, "tiny": torch.ones(1), **stages}
    torch.testing.assert_close(tree["model"], expected, rtol=0, atol=0)
    assert tree["own"] == {"plain": 0, "tensor": 0, "by rank": dict.fromkeys(range(3), "here")}
    assert ranks(2, load_sharded) == [True, True]


def save_module_state(form):
    rank = world().rank
    own = {f"stage{rank % 2}": {"hidden": torch.full((rank + 1,), rank), "calls": rank}}
    modules = {rank // 2: own} if form is dict else [own, None] if rank < 2 else [None, own]
    with opened(keep_last=1, keep_weights=1) as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, state_at(step) | {"modules": modules})


@pytest.mark.parametrize("form", [dict, list])
def test_each_ranks_module_state_is_saved_as_state_and_not_as_weights(ranks, form):
    ranks(3, save_module_state, form)
    modules = read_tensors(open_checkpoint("run").tree["modules"])
    for rank in range(3):
        saved = modules[rank // 2][f"stage{rank % 2}"]
        assert saved["calls"] == rank and saved["hidden"].tolist() == [rank] * (rank + 1)
    assert "modules" not in open_checkpoint("run", 1).tree


def save_replicas():
    model = {f"w{index}": torch.nn.Parameter(torch.full((8,), index + 0.0)) for index in range(4)}
    model["buffer"] = torch.full((8,), world().rank)
    with pytest.MonkeyPatch.context() as patch, opened() as checkpoints:
        patch.setattr(plan, "BYTES_PER_TURN", 32)
        checkpoints.save(1, {"model": model})


def test_replicas_share_the_writing_but_buffers_are_rank_zeros(ranks):
    ranks(2, save_replicas)
    files = [safetensors.torch.load_file(file_of(1, f"weights-0000{rank}")) for rank in (0, 1)]
    assert [sorted(file) for file in files] == [["buffer", "w0", "w2"], ["w1", "w3"]]
    assert not files[0]["buffer"].any()


def save_with_a_fault(fault):
    rank = world().rank
    tree = {"model": {"w": flat_parts(GRID, [10, 20])[rank]}}
    if fault == "unstorable":
        tree = {"callbacks": {"mine": object() if rank else 0}}
    elif fault == "disk":
        tree = {"model": {"w": flat_parts(GRID, [10])[rank]}}
    with pytest.MonkeyPatch.context() as patch, opened() as checkpoints:
        checkpoints.save(1, state_at(1))
        checkpoints.wait()
        if fault == "disk" and rank == 1:
            patch.setattr("os.fsync", lambda _: Path("/dev/full").write_bytes(b"x"))
        with pytest.raises((CheckpointError, UsageError)) as raised:
            checkpoints.save(2, tree)
            checkpoints.wait()
    return str(raised.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("gap", "Cannot save w: the ranks' parts do not hold each"),
        ("unstorable", "callbacks/mine cannot be saved"),
        ("disk", "No space left on device"),
    ],
)
def test_one_ranks_fault_reaches_all_and_commits_nothing(ranks, fault, message):
    assert all(message in said for said in ranks(2, save_with_a_fault, fault))
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step_000001"]


def save_halves():
    with opened() as checkpoints:
        for step in (1, 2):
            checkpoints.save(step, {"model": {"w": flat_parts(GRID, [14])[world().rank]}})


def resume_and_list_hashed():
    hashed, verify = [], catalog.verify

    def watched(storage, folder, files):
        hashed.extend(file.name for file in files if folder.endswith("1"))
        verify(storage, folder, files)

    with pytest.MonkeyPatch.context() as patch, opened() as checkpoints:
        patch.setattr(catalog, "verify", watched)
        return checkpoints.latest().step, len(hashed)


@pytest.mark.parametrize("damage", [flip, Path.unlink])
def test_damage_that_one_rank_finds_sends_all_back(ranks, damage):
    ranks(2, save_halves)
    damage(file_of(2, "weights-00001"))
    assert ranks(2, resume_and_list_hashed) == [(1, 1), (1, 1)]


def save_grid():
    with opened() as checkpoints:
        shards = [((0, 0), GRID[:2]), ((2, 0), GRID[2:])]
        checkpoints.save(1, {"model": {"w": LocalShards((5, 7), GRID.dtype, shards)}})


def test_a_manifest_that_lacks_a_shard_is_an_error():
    save_grid()
    edit_manifest(1, lambda fields: fields["layouts"][0]["boxes"].pop())
    with pytest.raises(CheckpointError, match="does not hold each element of 'w' once"):
        open_checkpoint("run")


def test_a_rank_reads_only_its_rows_and_only_a_few_at_a_time(monkeypatch):
    save_grid()
    saved, sizes, read_into = open_checkpoint("run").tree["model"]["w"], [], LocalStorage.read_into
    saved.read()
    monkeypatch.setattr(lazy_tensor, "CHUNK", 7 * 4)
    monkeypatch.setattr(
        LocalStorage, "read_into", lambda *a: sizes.append(len(a[-1])) or read_into(*a)
    )
    target = torch.zeros(2, 3, dtype=torch.float64)
    saved.read_into(LocalShards((5, 7), target.dtype, [((3, 2), target)]))
    assert torch.equal(target, GRID[3:, 2:5].double())
    assert sizes == [7 * 4, 7 * 4]


def test_another_shape_is_refused_by_name():
    save_grid()
    with pytest.raises(UsageError, match=r"w has shape \[5, 7\] in the checkpoint and \[7, 5\]"):
        open_checkpoint("run").tree["model"]["w"].read_into(torch.zeros(7, 5))


def test_a_plan_for_1024_ranks_grows_with_tensors_plus_ranks():
    shapes = [(1024, width) for width in (1, 2, 3, 4)]
    specs = {f"w{i}": TensorSpec("weights", "float32", shapes[i % 4], True) for i in range(10_000)}
    form_of = {name: index % 4 for index, name in enumerate(specs)}
    forms = [[Sharding("float32", s, (((r, 0), (1, s[1])),)) for s in shapes] for r in range(1024)]
    made = plan.make_plan(700, [specs], [(form_of, list(range(1024)))], forms)
    assert [len(layout.boxes) for layout in made.layouts] == [1024] * 4
    assert {offset for _, (offset, _) in made.to_write["weights"]} == {(700, 0)}
    assert len(made.to_write["weights"]) == 10_000
    assert len(json.dumps([made.layouts, made.tensors], default=vars)) < 500_000
