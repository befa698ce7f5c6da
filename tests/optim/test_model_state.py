"""Models with unusual buffers, extra state and loaders resume bit for bit."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import truestep as ts
from tests.optim.support import assert_resumes, fit, mlp, samples
from tests.support import assert_identical
from truestep.distributed.group import Group
from truestep.parallel.state_dict import (
    DynamicBuffers,
    check_weights,
    load_model_state_dict,
    model_state_dict,
)


def around(layer):
    def build():
        first, _, last = mlp()
        return nn.Sequential(first, layer(), last)

    return build


class Bank(nn.Module):
    """Remembers each batch's mean in a buffer that grows."""

    def __init__(self, start):
        super().__init__()
        if start != "absent":
            first = {"none": None, "empty": torch.empty(0), "one row": torch.zeros(1, 8)}[start]
            self.register_buffer("rows", first)

    def forward(self, x):
        rows = [x.detach().mean(0, keepdim=True)]
        if getattr(self, "rows", None) is not None:
            rows.append(self.rows)
        self.register_buffer("rows", torch.cat(rows))
        return x - self.rows.mean(0)


class IntegerAtFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor(0))

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.detach().mean()
        return x - self.mean


class ExtraState(nn.Module):
    def __init__(self):
        super().__init__()
        self.means = torch.zeros(1)

    def forward(self, x):
        self.means = torch.cat([self.means, x.detach().mean()[None]])
        return x - self.means.sum()

    def get_extra_state(self):
        return self.means

    def set_extra_state(self, state):
        self.means = state


class Versioned(nn.Linear):
    """Its first version stored the weight negated."""

    _version = 2

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += 0.1
        return super().forward(x) * self.total

    def _load_from_state_dict(self, state_dict, prefix, metadata, *args):
        if metadata.get("version") != 2:
            state_dict[prefix + "weight"] = -state_dict[prefix + "weight"]
        self.loaded_total = float(state_dict[prefix + "total"])
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)


class AssignsParameters(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def _load_from_state_dict(self, state_dict, prefix, *args):
        self.weight = nn.Parameter(state_dict[prefix + "weight"].clone())
        self.bias = nn.Parameter(state_dict[prefix + "bias"].clone())


def with_hooks():
    """A layer that is stored transposed, under another name."""

    def save(module, state_dict, prefix, metadata):
        state_dict[prefix + "kernel"] = state_dict.pop(prefix + "weight").t()

    def load(module, state_dict, prefix, *args):
        state_dict[prefix + "weight"] = state_dict.pop(prefix + "kernel").t()

    layer = nn.Linear(8, 8)
    layer.register_state_dict_post_hook(save)
    layer.register_load_state_dict_pre_hook(load)
    return layer


LAYERS = {
    "a buffer that starts as None": lambda: Bank("none"),
    "a buffer that starts empty": lambda: Bank("empty"),
    "a buffer that grows": lambda: Bank("one row"),
    "a buffer that appears": lambda: Bank("absent"),
    "a buffer that changes dtype": IntegerAtFirst,
    "lazy buffers": lambda: nn.LazyBatchNorm1d(affine=False),
    "extra state that grows": ExtraState,
    "a versioned loader": Versioned,
    "a loader that assigns parameters": AssignsParameters,
    "state dict hooks": with_hooks,
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "the older spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(8, 8)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_model_resumes_with(name):
    assert_resumes(stops=[3], model=around(LAYERS[name]))


def test_an_expanded_buffer_is_loaded():
    model = nn.Module()
    model.register_buffer("offsets", torch.zeros(8).expand(4, 8))
    saved = torch.arange(8.0).repeat(4, 1)
    load_model_state_dict(model, model_state_dict(model), {"offsets": saved}, complete=True)
    assert torch.equal(model.offsets, saved)


def quantization_aware():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), *mlp(), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


@pytest.mark.filterwarnings("ignore")
def test_quantization_aware_training_resumes():
    weights = assert_resumes(stops=[3], model=quantization_aware)
    quantization_aware().load_state_dict(weights)


def fit_bank(run_dir, stop, engine):
    # The layer mixes a batch's samples, which the check of a split step rightly refuses.
    options = {"parallel": {"engine": engine}, "guard": {"verify": False}}
    fit(run_dir, around(lambda: Bank("none")), stop=stop, **options)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_a_growing_buffer_resumes_on_two_ranks(ranks, engine):
    for run_dir, stop in [("unbroken", None), ("resumed", 3), ("resumed", None)]:
        ranks(2, fit_bank, run_dir, stop, engine)
    assert_identical(ts.load_weights("resumed"), ts.load_weights("unbroken"))


def test_a_modules_own_loader_sees_the_saved_values():
    fit("run", around(Versioned), stop=3)
    assert fit("run", around(Versioned)).model[1].loaded_total == pytest.approx(0.3)


def test_swapping_in_an_average_leaves_the_trained_weights_as_they_were():
    expected = fit("plain", around(Versioned)).model
    trainer = fit("run", around(Versioned), callbacks=[ts.EMA(0.5)])
    trainer.evaluate(samples())
    assert_identical(trainer.model.named_parameters(), expected.named_parameters())


@pytest.mark.parametrize("start", ["none", "empty", "one row"])
def test_an_earlier_copy_in_memory_is_put_back(start):
    model = around(lambda: Bank(start))()
    dynamic = DynamicBuffers(model)
    saved = copy.deepcopy(model_state_dict(model))
    assert not dynamic.names()
    model(torch.ones(2, 8))
    assert dynamic.names() == {"1.rows": True}
    check_weights(model, model_state_dict(model), saved, Group(), "it", dynamic=dynamic.names())
    load_model_state_dict(model, model_state_dict(model), saved, complete=True)
    assert_identical(model.state_dict(), saved)


def test_a_buffer_that_is_loaded_anew_goes_to_the_models_device():
    model = around(lambda: Bank("empty"))().to("meta")
    load_model_state_dict(model, model_state_dict(model), {"1.rows": torch.ones(3, 8)})
    assert model[1].rows.is_meta
    assert model[1].rows.shape == (3, 8)


def with_mask(size):
    layer = nn.Identity()
    if size:
        layer.register_buffer("mask", torch.ones(size))
    return layer


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (lambda: with_mask(4), lambda: with_mask(5), r"1\.mask has shape \(4,\) there and \(5,\)"),
        (lambda: with_mask(4), lambda: with_mask(0), r"1\.mask is not in the model"),
        (lambda: with_mask(0), lambda: with_mask(4), r"1\.mask is missing"),
        (
            lambda: nn.BatchNorm1d(8),
            lambda: nn.BatchNorm1d(8, track_running_stats=False),
            r"1\.running_mean is not in the model",
        ),
    ],
)
def test_a_buffer_that_the_script_changed_is_refused(before, after, message):
    fit("run", around(before), stop=3)
    with pytest.raises(ts.UsageError, match=message):
        fit("run", around(after))


@pytest.mark.parametrize("start", ["none", "one row", "absent"])
def test_the_best_weights_are_loaded_with_their_own_buffer_shapes(start):
    valid = {"every": 2, "score": "loss", "mode": "max", "load_best": True}
    model = fit("run", around(lambda: Bank(start)), valid_data=samples(), valid=valid).model
    assert len(model[1].rows) < len(ts.load_weights("run")["1.rows"])
    assert_identical(model.state_dict(), ts.load_weights("run", "best"))
