import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import truestep as ts
from tests.data.support import CPU, assert_in_step, loader_of, real, take
from truestep.data.batches import Position, map_tensors
from truestep.data.build import build_loader
from truestep.data.splitting import pack_rows, split_by_length
from truestep.distributed.group import Group


def texts(count, longest=40, seed=0):
    generator = random.Random(seed)
    lengths = [min(int(generator.lognormvariate(2, 0.8)) + 1, longest) for _ in range(count)]
    return [
        {"input_ids": [generator.randrange(1, 30) for _ in range(length)], "number": number}
        for number, length in enumerate(lengths)
    ]


def plain(batch):
    return map_tensors(torch.Tensor.tolist, batch)


def test_each_sequence_is_padded_to_its_own_longest_and_the_rest_passes_through():
    samples = [
        {"input_ids": [5, 6, 7], "labels": [1], "weights": [1, 0.5, 1], "score": 1, "text": "a"},
        {"input_ids": np.array([8]), "labels": (2, 3), "weights": [1], "score": 0.5, "text": "b"},
    ]
    batch = ts.TokenCollator(SimpleNamespace(pad_token_id=None, eos_token_id=9))(samples)
    assert plain(batch) == {
        "input_ids": [[5, 6, 7], [8, 9, 9]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
        "labels": [[1, -100], [2, 3]],
        "weights": [[1, 0.5, 1], [1, 0, 0]],
        "score": [1, 0.5],
        "text": ["a", "b"],
    }
    assert batch["score"].dtype == batch["weights"].dtype == torch.float32


def test_left_padding_multiples_and_causal_labels():
    collate = ts.TokenCollator(side="left", multiple=4, causal=True)
    batch = collate(
        [{"input_ids": torch.tensor([5, 6]), "tags": [0.0]}, {"input_ids": [], "tags": [1.0]}]
    )
    assert plain(batch) == {
        "input_ids": [[0, 0, 5, 6], [0, 0, 0, 0]],
        "attention_mask": [[0, 0, 1, 1], [0, 0, 0, 0]],
        "labels": [[-100, -100, 5, 6], [-100] * 4],
        "tags": [[0], [1]],
    }


def test_packing_restarts_positions_and_masks_each_first_label():
    batch = ts.TokenCollator(pack=True)([{"input_ids": [5, 6, 7]}, {"input_ids": [8, 9]}])
    assert plain(batch) == {
        "input_ids": [[5, 6, 7, 8, 9]],
        "position_ids": [[0, 1, 2, 0, 1]],
        "labels": [[-100, 6, 7, -100, 9]],
        "use_cache": False,
    }


def test_many_tokens_are_packed_in_short_rows_with_little_padding():
    lengths = [random.Random(n).randint(20, 500) for n in range(64)]
    places, rows, width = pack_rows(lengths)
    used = np.zeros((rows, width), int)
    for (row, start), length in zip(places, lengths, strict=True):
        used[row, start : start + length] += 1
    assert used.max() == 1
    assert used.sum() == sum(lengths) > 0.93 * used.size
    assert width < 1100


@pytest.mark.parametrize(
    ("options", "sample", "message"),
    [
        ({}, {"text": "a"}, r"got keys \['text'\]\. Tokenize"),
        ({"pad": None}, {}, "not None"),
        ({"pack": True}, {"input_ids": [1, 2], "labels": 1}, "one label for each token"),
        ({"pack": True}, {"input_ids": [1, 0], "attention_mask": [1, 0]}, "no padding"),
    ],
)
def test_what_cannot_be_collated_is_refused(options, sample, message):
    with pytest.raises(ts.UsageError, match=message):
        ts.TokenCollator(**options)([sample])


def test_any_split_by_length_covers_the_step_once_within_its_limits():
    generator = random.Random(0)
    for _ in range(400):
        lengths = np.array([generator.randrange(200) for _ in range(generator.randint(1, 30))])
        ranks, limit = generator.randint(1, 4), generator.choice([1, 2, 5, 99])
        least, cost = generator.choice([1, 1, 4]), generator.choice([None, 0, 64, 8192])
        splits = [split_by_length(lengths, r, ranks, limit, least, cost) for r in range(ranks)]
        pieces = [[] if split.is_padding else split.rows for split in splits]
        rows = [row for own in pieces for piece in own for row in piece]
        assert sorted(rows) == list(range(len(lengths)))
        for split, own in zip(splits, pieces, strict=True):
            count = split.num_micro_batches
            assert len(own) <= len(pieces[0]) <= count == splits[0].num_micro_batches >= least
            assert all(0 < len(piece) <= limit for piece in split.rows)


def test_cuts_cost_about_what_the_best_possible_do():
    def cost(pieces):
        return sum(len(piece) * max(piece) + 64 for piece in pieces)

    found = best = 0
    for seed in range(20):
        lengths = sorted(len(sample["input_ids"]) * 3 for sample in texts(32, 200, seed))
        cheapest = [0]
        for stop in range(1, 33):
            cheapest.append(min(cheapest[n] + cost([lengths[n:stop]]) for n in range(stop)))
        split = split_by_length(np.array(lengths), 0, 1, 32, 1, 64)
        found += cost([lengths[row] for row in piece] for piece in split.rows)
        best += cheapest[-1]
    assert found < 1.03 * best


def test_ranks_get_about_equal_tokens():
    lengths = np.array([len(sample["input_ids"]) for sample in texts(64)])
    splits = [split_by_length(lengths, rank, 4, 99, 1, None) for rank in range(4)]
    tokens = [lengths[split.rows[0]].sum() for split in splits]
    assert max(tokens) < 1.05 * min(tokens)


class Measured(list):
    """Knows its lengths, and counts its reads."""

    reads = 0

    @property
    def lengths(self):
        return [len(sample["input_ids"]) for sample in self]

    def __getitem__(self, index):
        self.reads += 1
        return super().__getitem__(index)


@pytest.mark.parametrize("kind", [list, Measured])
@pytest.mark.parametrize("budget", [None, 90])
def test_steps_keep_their_samples_on_any_layout(kind, budget):
    data, collate = kind(texts(50)), ts.TokenCollator(pass_cost=4)
    settings = {"batch_size": 12, "batch_tokens": budget}
    loader = loader_of(data, collate, **settings)
    total = loader.total_steps(3, 0, Position())
    alone = take(loader, total)
    assert alone[-1].position == Position(3, 0)
    assert len(alone[0].micro_batches) > 1
    loaders = [loader_of(data, collate, rank=r, size=3, **settings) for r in range(3)]
    shared = [take(loader, total) for loader in loaders]
    assert_in_step(*shared)
    for expected, *steps in zip(alone, *shared, strict=True):
        micros = [micro for step in steps for micro in real(step)]
        found = {row: n for m in micros for row, n in zip(m.rows, m.batch["number"], strict=True)}
        assert [found[row] for row in range(len(found))] == list(expected.indices)
        assert sum(m.batch["attention_mask"].sum() for m in micros) <= (budget or 9999)


def test_with_known_lengths_a_rank_reads_only_its_share():
    data = Measured(texts(24))
    loader = loader_of(data, ts.TokenCollator(), batch_size=24, batch_tokens=999, size=3)
    data.reads = 0
    take(loader, 1)
    assert data.reads == 8


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_stream_under_a_token_budget_takes_the_steps_of_its_map_style_form(drop_last):
    def numbers(data, count, *place):
        settings = {"batch_size": 7, "batch_tokens": 50, "shuffle": False, "drop_last": drop_last}
        steps = take(loader_of(data, ts.TokenCollator(), **settings), count, *place)
        return steps, [sorted(int(n) for m in real(s) for n in m.batch["number"]) for s in steps]

    stream = dict(enumerate(texts(40))).values()
    steps, found = numbers(stream, 20)
    assert found == numbers(texts(40), 20)[1]
    assert numbers(stream, 17, steps[2].position, 3)[1] == found[3:]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_packed_samples_give_the_padded_batchs_gradient(family, attention, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr("truestep.data.splitting._ATTENTION_WIDTH", 64)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=30, intermediate_size=32, max_position_embeddings=40, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    samples = [{"input_ids": sample["input_ids"]} for sample in texts(12)]
    packed = ts.TokenCollator(pack=True, multiple=8)(samples)
    assert 1 < len(packed["input_ids"]) < 12

    def gradient(batch):
        return torch.autograd.grad(model.eval()(**batch).loss, list(model.parameters()))

    padded = gradient(ts.TokenCollator(causal=True)(samples))
    torch.testing.assert_close(gradient(packed), padded, atol=1e-6, rtol=1e-4)


def test_a_subclass_measures_samples_of_its_own():
    class Pairs(ts.TokenCollator):
        def length(self, pair):
            return 2 * max(map(len, pair))

        def __call__(self, pairs):
            return super().__call__([{"input_ids": ids} for ids in itertools.chain(*pairs)])

    pairs = [([1] * n, [2]) for n in (1, 90, 2, 80)]
    (step,) = take(loader_of(pairs, Pairs(), shuffle=False), 1)
    assert [(m.rows, m.batch["input_ids"].shape) for m in real(step)] == [
        ([1, 3], (4, 90)),
        ([2, 0], (4, 2)),
    ]


def test_a_model_can_ask_for_one_row_or_for_no_extra_micro_batches():
    def shapes(collate, **options):
        data = [{"input_ids": [1] * length} for length in (900, 900, 900, 2, 2)]
        loader = build_loader(
            data, collate, ts.Config(), Group(), CPU, training=True, name="data", **options
        )
        return [micro.batch["input_ids"].shape for micro in take(loader, 1)[0].micro_batches]

    assert shapes(ts.TokenCollator(pack=True)) == [(3, 902)]
    assert shapes(ts.TokenCollator(pack=True), one_row=True) == [(1, 2704)]
    assert shapes(ts.TokenCollator()) == [(3, 900), (2, 2)]
    assert shapes(ts.TokenCollator(), may_split=False) == [(5, 900)]
