"""Models that are built on the meta device. The suite of all engines trains one on each."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn

import truestep as ts
from tests import support
from truestep.distributed.shards import LocalShards
from truestep.parallel import deferred_init
from truestep.parallel.meta_init import initialize, materialize

CPU = torch.device("cpu")


class Varied(nn.Module):
    """Initialises its weights in most of the ways that real models do."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(300, 256, padding_idx=3)
        self.head = nn.Linear(256, 300)
        self.head.weight = self.embed.weight
        self.attention = nn.MultiheadAttention(16, 2)
        self.norm = nn.BatchNorm1d(7)
        self.cut, self.square, self.halved = (nn.Linear(40, 40) for _ in range(3))
        self.scale = nn.Parameter(torch.empty(()))
        self.register_buffer("table", torch.empty(5), persistent=False)

    def reset_parameters(self):
        nn.init.trunc_normal_(self.cut.weight, std=1.0, a=-0.5, b=0.5)
        nn.init.orthogonal_(self.square.weight)
        self.halved.weight.data.fill_(3.0)
        self.halved.weight[0] = 1.0
        self.scale.data = torch.tensor(2.5)
        self.table = torch.arange(5.0)
        self.cut.bias.copy_(self.square.bias.flip(0))
        self.halved.weight.mul_(0.5)


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


def materialized(model, seed=0):
    assert materialize(model, CPU, seed) == set()
    return model


def test_each_module_initialises_itself():
    model = on_meta(Varied)
    weight, state = model.embed.weight, torch.get_rng_state()
    python_state, numpy_state = random.getstate(), np.random.get_state()[1]
    materialized(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert random.getstate() == python_state
    assert np.array_equal(np.random.get_state()[1], numpy_state)
    assert model.embed.weight is weight is model.head.weight
    assert weight.std().item() == pytest.approx(1, abs=0.02)
    assert weight.abs().sum(1).eq(0).nonzero().tolist() == [[3]]
    assert len(weight[:, 0].unique()) == len(weight)
    assert 0 < model.head.bias.abs().max() <= 1 / math.sqrt(256)
    assert not model.attention.out_proj.bias.any()
    support.assert_identical(model.norm.state_dict(), nn.BatchNorm1d(7).state_dict())
    assert 0.4 < model.cut.weight.abs().max() <= 0.5
    assert torch.equal(model.cut.bias, model.square.bias.flip(0))
    square = model.square.weight
    torch.testing.assert_close(square @ square.T, torch.eye(40))
    assert model.halved.weight[:, 0].tolist() == [0.5] + [1.5] * 39
    assert model.scale.item() == 2.5
    assert model.table.tolist() == [0, 1, 2, 3, 4]
    assert not torch.equal(materialized(on_meta(Varied), seed=1).embed.weight, weight)


def test_a_seed_gives_the_values_that_earlier_versions_gave():
    first_and_last = {
        "embed.weight": [0.086831, 0.107857],
        "head.bias": [0.047366, 0.011571],
        "attention.in_proj_weight": [0.036484, 0.003782],
        "cut.weight": [0.220204, 0.423886],
        "square.weight": [-0.071472, -0.195974],
    }
    model = materialized(on_meta(Varied), seed=7)
    for name, values in first_and_last.items():
        ours = model.get_parameter(name).flatten()[[0, -1]]
        assert ours.tolist() == pytest.approx(values, abs=2e-6)


def test_a_rank_draws_little_more_than_its_shard():
    model = on_meta(nn.Linear, 2**12, 2**12, bias=False)
    shard = LocalShards.of_flat(torch.empty(2**17), 2**20 + 5, model.weight.shape)
    with torch.profiler.profile(record_shapes=True) as profile:
        assert initialize(model, {"weight": shard}, 0) == set()
    shapes = [event.input_shapes[0] for event in profile.events() if event.name == "aten::uniform_"]
    shapes.remove([2**12, 2**12])  # the call that was only recorded
    assert 2**17 <= sum(map(math.prod, shapes)) < 2**19


@pytest.mark.parametrize("seed", range(5))
def test_any_part_of_a_tensor_gets_the_values_that_the_whole_would(seed, monkeypatch):
    monkeypatch.setattr(deferred_init, "_CHUNK_ELEMENTS", 100)
    whole = dict(materialized(on_meta(Varied)).named_parameters())
    generator = torch.Generator().manual_seed(seed)
    spans = {
        name: sorted(torch.randint(p.numel() + 1, (2,), generator=generator).tolist())
        for name, p in whole.items()
    }
    flat = {name: torch.empty(end - start) for name, (start, end) in spans.items()}
    parts = {
        name: LocalShards.of_flat(flat[name], spans[name][0], p.shape) for name, p in whole.items()
    }
    assert initialize(on_meta(Varied), parts, 0) == set()
    support.assert_identical(flat, {n: p.flatten()[slice(*spans[n])] for n, p in whole.items()})


def test_weights_that_have_values_keep_them():
    model = Varied()
    model.reset_parameters = None
    model.square = on_meta(nn.Linear, 40, 40)
    before = {name: p.clone() for name, p in model.state_dict().items() if not p.is_meta}
    outer = materialized(nn.Sequential(model.cut, model.norm, model.square))
    assert outer[2].weight.abs().max() <= 1 / math.sqrt(40)
    support.assert_identical({name: model.state_dict()[name] for name in before}, before)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_hugging_face_model_is_initialised_as_its_constructor_would(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
    sizes |= {"vocab_size": 99, "intermediate_size": 96, "bos_token_id": 1, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, tie_word_embeddings=True, **sizes)
    build = transformers.AutoModelForCausalLM.from_config
    model, ordinary = materialized(on_meta(build, config)), build(config)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    support.assert_identical(model.named_buffers(), ordinary.named_buffers())
    for ours, theirs in zip(model.parameters(), ordinary.parameters(), strict=True):
        torch.testing.assert_close(ours.std(), theirs.std(), rtol=0.1, atol=0)
        torch.testing.assert_close(ours.mean(), theirs.mean(), rtol=0, atol=0.003)


def with_a_bare_parameter():
    model = support.tagger()
    model[1].extra = nn.Parameter(torch.ones(3))
    return model


def test_a_weight_that_nothing_initialises_must_be_loaded():
    with pytest.raises(ts.UsageError, match=r"1\.extra came from the meta device"):
        support.make_trainer(on_meta(with_a_bare_parameter), max_steps=1, run_dir="no").fit()
    support.make_trainer(with_a_bare_parameter(), max_steps=1, run_dir="first").fit()
    support.make_trainer(on_meta(with_a_bare_parameter), max_steps=1, init_from="first").fit()
    assert ts.load_weights("run")["1.extra"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("as_buffer", [True, False])
def test_a_table_that_neither_a_module_nor_a_checkpoint_fills_is_refused(as_buffer):
    model, table = on_meta(support.tagger), on_meta(torch.arange, 4)
    if as_buffer:
        model[1].register_buffer("table", table, persistent=False)
    else:
        model[1].table = table
    with pytest.raises(ts.UsageError, match=r"Block\.table was made on the meta device"):
        support.make_trainer(model)


def test_one_rank_of_many_holds_only_its_share():
    pytest.importorskip("transformers")
    from benchmarks.engines import lay_out

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
    parameters, _, held = lay_out(sizes, 256, {"engine": "fsdp", "tensor": 2})
    assert held == pytest.approx(3 * 4 * parameters / 256, rel=0.01)
