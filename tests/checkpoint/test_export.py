import json
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.checkpoint.support import file_of, flip, listing, opened, save_steps, state_at
from tests.support import assert_identical, tagger
from truestep import CheckpointError, UsageError, load_weights
from truestep.checkpoint.export import export_weights
from truestep.checkpoint.inspection import inspect_run
from truestep.checkpoint.storage import LocalStorage


@pytest.mark.parametrize(
    ("path", "which", "step"),
    [
        ("run", "newest", 3),
        ("run", "best", 1),
        (Path("run"), 2, 2),
        ("run/checkpoints/step_000002/", "newest", 2),
    ],
)
def test_which_weights(path, which, step):
    save_steps([1, 2, 3], scores={1: 0.1, 2: 0.2}, keep_best=1)
    before = listing("run")
    assert_identical(load_weights(path, which), state_at(step)["model"])
    assert listing("run") == before


@pytest.mark.parametrize(
    ("path", "which", "message"),
    [
        ("run", "best", "has a score"),
        ("run", 5, r"no step 5. It has \[1\]"),
        ("run", "last", "Use 'newest', 'best' or a step"),
        ("run/checkpoints/step_000001", "best", "name the run's folder"),
        ("nowhere", "newest", "no weights at nowhere"),
        ("model.pt", "newest", "Pickled files"),
        ("absent.safetensors", "newest", "is missing"),
    ],
)
def test_a_path_or_choice_that_names_no_weights_is_refused(path, which, message):
    save_steps([1])
    torch.save({}, "model.pt")
    with pytest.raises(UsageError, match=message):
        load_weights(path, which)


def test_an_export_has_the_average_under_every_tied_name():
    model = tagger(tied=True)
    average = {"0.weight": torch.ones_like(model[0].weight)}
    with opened() as checkpoints:
        checkpoints.save(1, {"model": model.state_dict(keep_vars=True), "average": average})
    expected = model.state_dict() | average | {"3.weight": average["0.weight"]}
    weights = load_weights("run")
    assert_identical(weights, expected)
    assert weights["0.weight"] is weights["3.weight"]
    assert export_weights("run", "out/model.safetensors").step == 1
    assert_identical(safetensors.torch.load_file("out/model.safetensors"), expected)
    with pytest.raises(UsageError, match="is a folder"):
        export_weights("run", "out")


def test_weights_need_no_optimizer_state():
    save_steps([1])
    file_of(1, "state").unlink()
    assert_identical(load_weights("run"), state_at(1)["model"])


@pytest.mark.parametrize("reads_before", range(7))
def test_loading_beside_a_run_whose_retention_takes_the_checkpoint(
    reads_before, monkeypatch, caplog
):
    save_steps([1])
    reads, read_into = iter(range(100)), LocalStorage.read_into
    with opened(keep_last=1) as checkpoints:

        def overtaken(*args):
            if next(reads) == reads_before:
                checkpoints.save(2, state_at(2))
                checkpoints.wait()
            read_into(*args)

        monkeypatch.setattr(LocalStorage, "read_into", overtaken)
        assert_identical(load_weights("run"), state_at(2)["model"])
    assert not caplog.records


def test_plain_files_and_hugging_face_folders():
    weights = tagger().state_dict()
    Path("hub").mkdir()
    for index, (name, tensor) in enumerate(weights.items()):
        safetensors.torch.save_file({name: tensor}, f"blob{index}")
        Path(f"hub/{index}.safetensors").symlink_to(f"../blob{index}")
    assert list(load_weights("hub/0.safetensors")) == ["0.weight"]
    with pytest.raises(UsageError, match="Name one of them"):
        load_weights("hub")

    index = Path("hub/model.safetensors.index.json")
    shards = {name: f"{number}.safetensors" for number, name in enumerate(weights)}
    index.write_text(json.dumps({"weight_map": shards}))
    assert_identical(load_weights("hub"), weights)
    index.write_text(json.dumps({"weight_map": {"0.weight": "../blob0"}}))
    with pytest.raises(CheckpointError, match="lacks"):
        load_weights("hub")


def test_a_plain_file_cut_anywhere_is_refused():
    data = safetensors.torch.save({"w": torch.ones(3)})
    for length in range(len(data)):
        Path("cut.safetensors").write_bytes(data[:length])
        with pytest.raises(CheckpointError, match="not valid safetensors"):
            load_weights("cut.safetensors")


def test_inspection():
    save_steps([1, 2, 3], scores={2: 0.5}, keep_weights=1)
    flip(file_of(3, "state"))
    rows = inspect_run("run")
    assert [(row.step, row.kind, row.score, row.valid) for row in rows] == [
        (1, "weights", None, True),
        (2, "full", 0.5, True),
        (3, "full", None, False),
    ]
    files = [file_of(2, "weights"), file_of(2, "state"), *Path("run").glob("*/frozen/*")]
    assert rows[1].size == sum(path.stat().st_size for path in files)
    assert file_of(3, "state").name in rows[2].damage
    assert [row.step for row in inspect_run(rows[1].path)] == [2]
    with pytest.raises(UsageError, match="no run at"):
        inspect_run("nowhere")


def test_inspection_does_not_import_torch():
    save_steps([1])
    program = (
        "import sys; from truestep.checkpoint.inspection import inspect_run;"
        "assert inspect_run('run')[0].valid and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_parts_of_a_tensor_subclass_come_with_a_warning(caplog):
    with opened() as checkpoints:
        checkpoints.save(1, {"model": {"fc.weight.flattened.qdata": torch.ones(2)}})
    assert list(load_weights("run")) == ["fc.weight.flattened.qdata"]
    assert "fc.weight is a tensor subclass" in caplog.text
