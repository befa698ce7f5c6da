import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import truestep as ts
from tests.data.support import loader_of, real, stored, take
from truestep.data.batches import Position
from truestep.data.readers import open_reader

datasets = pytest.importorskip("datasets")


def table(size=9):
    return datasets.Dataset.from_dict(
        {
            "n": list(range(size)),
            "grid": [[[n, 0.5], [1.0, 2.0]] for n in range(size)],
            "flag": [n % 2 == 0 for n in range(size)],
            "text": [f"row {n}" for n in range(size)],
        }
    )


@pytest.mark.parametrize("view", [None, "torch", "numpy"])
def test_a_batch_is_what_the_librarys_torch_format_gives(view):
    data = table().shuffle(seed=0).with_format(view)
    for step in take(loader_of(Subset(data, range(1, 9)), batch_size=5), 2):
        batch = step.micro_batches[0].batch
        expected = data.with_format("torch")[(step.indices + 1).tolist()]
        assert batch.pop("text") == list(expected.pop("text"))
        torch.testing.assert_close(batch, expected)


def test_chosen_columns_and_decoded_features_are_honoured():
    (step,) = take(loader_of(table().with_format("torch", columns=["n"])), 1)
    assert list(step.micro_batches[0].batch) == ["n"]
    image = pytest.importorskip("PIL.Image").fromarray(np.full((2, 3), 7, np.uint8))
    images = datasets.Dataset.from_dict({"image": [image] * 2}).with_format("torch")
    (step,) = take(loader_of(images), 1)
    assert step.micro_batches[0].batch["image"].tolist() == [[[[7] * 3] * 2]] * 2


@pytest.mark.parametrize(
    ("column", "message"), [([[1], [1, 2]], "'x' differs in shape"), ([1, None], "missing values")]
)
def test_a_column_that_makes_no_tensor_is_named(column, message):
    with pytest.raises(ts.UsageError, match=message):
        take(loader_of(datasets.Dataset.from_dict({"x": column})), 1)


def test_a_transform_gets_whole_batches_unless_it_draws_and_then_is_the_same_on_any_layout():
    def values(transform, limit):
        steps = take(loader_of(table().with_transform(transform), micro_batch_size=limit), 2)
        return [x for step in steps for micro in real(step) for x in micro.batch["x"].tolist()]

    def augment(rows):
        return {"x": [random.random() for _ in rows["n"]]}

    assert values(lambda rows: {"x": [len(rows["n"])] * len(rows["n"])}, 3) == [3] * 18
    assert values(augment, 2) == values(augment, 9)
    assert len(set(values(augment, 9))) == 18


def test_lengths_come_from_the_offsets_of_a_shuffled_and_sliced_table():
    rows = [{"input_ids": [1] * (n % 7), "labels": [1] * (n % 5)} for n in range(30)]
    data = datasets.Dataset.from_list(rows).select(range(3, 28)).shuffle(seed=0)
    collate = ts.TokenCollator()
    assert open_reader(data).lengths(collate).tolist() == [collate.length(row) for row in data]


@pytest.mark.parametrize(("buffer", "workers"), [(0, 0), (0, 1), (8, 0)])
def test_a_stream_resumes_exactly_even_though_its_state_lacks_the_buffer(
    buffer, workers, monkeypatch
):
    monkeypatch.setattr("truestep.data.resumable._SNAPSHOT_INTERVAL", 0)

    def build_loader(workers):
        stream = table(24).select_columns("n").to_iterable_dataset(num_shards=3)
        stream = stream.shuffle(seed=0, buffer_size=buffer) if buffer else stream
        return loader_of(stream, batch_size=6, num_workers=workers)

    def numbers(steps):
        return [step.micro_batches[0].batch["n"].tolist() for step in steps]

    loader = build_loader(0)
    steps = take(loader, 9)
    assert sorted(np.ravel(numbers(steps[4:8]))) == list(range(24))
    assert not buffer or numbers(steps[:4]) != numbers(steps[4:8])
    for done in (2, 4, 7):
        resumed = build_loader(workers)
        position = resumed.load_state_dict(stored(loader, steps[done - 1].position))
        assert numbers(take(resumed, 9 - done, position, done)) == numbers(steps[done:])


def test_a_shuffled_stream_has_its_own_order_with_or_without_a_worker():
    stream = table(24).select_columns("n").to_iterable_dataset(num_shards=4)
    stream = stream.shuffle(seed=1, buffer_size=6)
    expected = [row["n"] for row in stream]
    for workers in (0, 1):
        (step,) = take(loader_of(stream, batch_size=24, num_workers=workers), 1)
        assert step.micro_batches[0].batch["n"].tolist() == expected


def test_a_checkpoint_whose_stream_saw_its_worker_goes_on_in_that_order():
    stream = table(24).select_columns("n").to_iterable_dataset(num_shards=4)
    stream = stream.shuffle(seed=1, buffer_size=6)
    expected = [int(row["n"]) for row in DataLoader(stream, None, num_workers=1)]
    loader = loader_of(stream, batch_size=12, num_workers=1)
    state = stored(loader, Position(0, 12))
    del state["hides_worker"], state["fingerprints"]
    (step,) = take(loader, 1, loader.load_state_dict(state), 1)
    assert step.micro_batches[0].batch["n"].tolist() == expected[12:]


def test_a_stream_with_a_rarely_drawn_shuffled_part_resumes_exactly(monkeypatch):
    monkeypatch.setattr("truestep.data.resumable._SNAPSHOT_INTERVAL", 0)

    def build_loader():
        plain = table(200).select_columns("n").to_iterable_dataset()
        parts = [plain, plain.shuffle(seed=2, buffer_size=10)]
        return loader_of(datasets.interleave_datasets(parts, [0.9, 0.1], seed=0), batch_size=8)

    def numbers(steps):
        return [step.micro_batches[0].batch["n"].tolist() for step in steps]

    loader = build_loader()
    steps = take(loader, 20)
    for done in range(4, 16):
        resumed = build_loader()
        position = resumed.load_state_dict(stored(loader, steps[done - 1].position))
        assert numbers(take(resumed, 20 - done, position, done)) == numbers(steps[done:])
