import math
from pathlib import Path

import fsspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.checkpoint.support import file_of, flip, opened, save_steps, state_at
from truestep import load_weights
from truestep.checkpoint.inspection import inspect_run
from truestep.checkpoint.load import open_checkpoint

SCORES = {1: 5.0, 2: 3.0, 3: 4.0, 4: 1.0, 5: 2.0, 6: 1.0, 7: math.nan, 8: 6.0}


def kept(url="run"):
    rows = inspect_run(url)
    assert all(row.valid for row in rows)
    return tuple([row.step for row in rows if row.kind == kind] for kind in ("full", "weights"))


@pytest.mark.parametrize(
    ("options", "whole", "weights"),
    [
        ({}, [7, 8], []),
        ({"keep_last": 1, "keep_best": 1}, [4, 8], []),
        ({"keep_last": 1, "keep_best": 3}, [4, 5, 6, 8], []),
        ({"keep_weights": 2}, [7, 8], [5, 6]),
        ({"keep_last": 1, "keep_best": 2, "keep_weights": 3}, [4, 6, 8], [3, 5, 7]),
        ({"only_improved": True}, [2, 4, 8], []),
        ({"only_improved": True, "keep_last": 1, "keep_weights": 5}, [4, 8], [1, 2]),
    ],
)
def test_what_is_kept(options, whole, weights):
    save_steps(SCORES, scores=SCORES, **options)
    assert kept() == (whole, weights)


def test_weights_alone_still_load():
    save_steps([1, 2], keep_last=1, keep_weights=1)
    assert [path.name[:7] for path in sorted(file_of(1, "man").parent.iterdir())] == [
        "manifes",
        "weights",
    ]
    checkpoint = open_checkpoint("run", 1)
    assert (list(checkpoint.tree), checkpoint.resumable) == (["model", "loop"], False)
    assert load_weights("run", 1)["base"][49] == 49


def test_a_users_files_stay_wherever_they_are():
    save_steps([1, 2])
    names = ["notes.txt", "step_000001/mine.safetensors", "step_000002/a/b", "step_7/x"]
    names += ["step_000000/model.safetensors", "frozen/base.safetensors"]
    paths = [Path("run/checkpoints", name) for name in names]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    save_steps([3, 4, 5], keep_weights=1)
    assert all(path.read_text() == "mine" for path in paths)
    assert kept() == ([4, 5], [3])


def test_an_old_checkpoint_whose_manifest_cannot_be_read_is_left_alone():
    save_steps([1, 2])
    flip(file_of(1, "manifest"))
    save_steps([3, 4, 5])
    assert [(row.step, row.valid) for row in inspect_run("run")] == [
        (1, False),
        (4, True),
        (5, True),
    ]


def test_a_damaged_best_gives_way_to_the_next(caplog):
    save_steps(SCORES, scores=SCORES, keep_best=2)
    flip(file_of(4, "weights"))
    with opened(keep_best=2) as checkpoints:
        assert checkpoints.best().step == 6
    assert "Step 4 is damaged" in caplog.text


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1, max_size=8),
    st.integers(1, 3),
    st.sampled_from(["min", "max"]),
    st.booleans(),
)
def test_saving_when_would_keep_says_so_keeps_the_best_across_restarts(events, n, mode, improved):
    url = "memory://retention"
    for step, (score, periodic) in enumerate(events):
        with opened(url, keep_last=1, keep_best=n, only_improved=improved) as checkpoints:
            checkpoints.latest()
            if checkpoints.would_keep(score, mode) or periodic:
                checkpoints.save(step, state_at(step), score=score, mode=mode)
    whole, best = kept(url)[0], open_checkpoint(url, "best").step
    fsspec.filesystem("memory").rm(url, recursive=True)
    order = sorted(range(len(events)), key=lambda step: events[step][0], reverse=mode == "max")
    assert best == order[0]
    assert set(whole) == {*order[:n], whole[-1]}


def test_would_keep_knows_the_save_in_flight():
    with opened(keep_best=1) as checkpoints:
        assert checkpoints.would_keep(2.0, "min") and checkpoints.best() is None
        checkpoints.save(1, state_at(1), score=2.0)
        answers = [checkpoints.would_keep(score, "min") for score in (1.0, 2.0, 3.0, math.nan)]
        assert answers == [True, False, False, False]
