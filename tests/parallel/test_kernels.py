"""The short cuts to torch's kernels give what the usual routes give."""

import random

import pytest
import torch
from torch import nn

import truestep as ts
from tests import support
from tests.support import assert_close, make_trainer
from truestep.optim.fused_adam import call_adam_kernel
from truestep.utils import onednn

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def rerouted(monkeypatch):
    """On any processor. Lists whether each product was large enough to be rerouted."""
    seen, is_large = [], onednn._is_large
    monkeypatch.setattr(onednn, "_MIN_WEIGHTS", 2**16)
    monkeypatch.setattr(onednn, "_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(onednn, "_MIN_BLOCK_ROWS", 150)
    monkeypatch.setattr(onednn, "_processor_gains", lambda: True)
    monkeypatch.setattr(onednn, "_is_large", lambda *x: seen.append(is_large(*x)) or seen[-1])
    return seen


def wide():
    torch.manual_seed(0)
    inner = nn.Embedding(support.VOCABULARY, 256), nn.Linear(256, 256), nn.Tanh()
    return nn.Sequential(*inner, nn.Linear(256, support.VOCABULARY))


FORMS = {
    "mm": lambda base, a, b: a @ b,
    "views": lambda base, a, b: a.T.contiguous().T[::2] @ b[:, 3:],
    "expanded": lambda base, a, b: a[:1].expand_as(a) @ b[:1].expand_as(b),
    "out": lambda base, a, b: torch.mm(a, b, out=base.T),
    "empty out": lambda base, a, b: torch.addmm(base, a, b, out=a.new_empty(0)),
    "bias": lambda base, a, b: torch.addmm(base[0], a, b),
    "strided bias": lambda base, a, b: torch.addmm(base[:, 0], a, b),
    "column": lambda base, a, b: torch.addmm(base[:, :1], a, b, beta=0.5, alpha=-2),
    "in place": lambda base, a, b: base.addmm_(a, b, alpha=3) + base,
    "no base": lambda base, a, b: torch.addmm(base * torch.nan, a, b, beta=0),
}


@needs_onednn
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_product_has_full_precision(rerouted, form):
    torch.manual_seed(0)
    tensors = torch.randn(200, 200), torch.randn(200, 160), torch.randn(160, 200)
    expected = FORMS[form](*(each.double() for each in tensors))
    with onednn.onednn_matmul(wide(), torch.device("cpu")):
        result = FORMS[form](*tensors)
    assert any(rerouted) == (form != "no base")
    torch.testing.assert_close(result, expected.float(), atol=1e-4, rtol=1e-5)


@needs_onednn
def test_any_layout_of_the_operands_gives_the_same_product(rerouted):
    draw = random.Random(0)

    def laid_out(rows, columns):
        spare = torch.randn(2 * rows + 3, 2 * columns + 3)
        return draw.choice(
            [
                torch.randn(rows, columns),
                torch.randn(columns, rows).T,
                torch.randn(rows + 1, columns)[1:],
                spare[3 : 3 + rows, 1 : 1 + columns],
                spare[:-3:2, :-3:2],
                spare[:1, :columns].expand(rows, columns),
                spare[:rows, :1].expand(rows, columns),
                spare.as_strided((rows, columns), (1, 1)),
            ]
        )

    for _ in range(120):
        rows, inner, columns = (draw.randint(129, 170) for _ in range(3))
        tensors = laid_out(rows, columns), laid_out(rows, inner), laid_out(inner, columns)
        tensors = draw.choice([tensors, (tensors[0][1], *tensors[1:])])
        with onednn._rerouted():
            result = torch.addmm(*tensors)
        assert rerouted.pop()
        expected = torch.addmm(*(each.double() for each in tensors)).float()
        torch.testing.assert_close(result, expected, atol=2e-4, rtol=1e-4)


@needs_onednn
def test_products_are_rerouted_only_while_the_trainer_works(rerouted):
    options = {"shuffle": False, "max_steps": 3}
    trainer = make_trainer(wide(), valid_data=support.tagged(8), **options)
    trainer.fit()
    assert any(rerouted)
    rerouted.clear()
    expected = support.plain_loop(wide(), support.tagged(21), 8, 3)
    assert not rerouted
    assert_close(ts.load_weights("run"), expected, 1e-4)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        trainer.evaluate(support.tagged(8))
    assert not rerouted


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_adams_kernel_alone_matches_its_step(kind):
    def run(directly):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(5)) for _ in range(3)]
        groups = [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.3, "maximize": True}]
        optimizer = kind(groups, weight_decay=0.1, betas=(0.8, 0.9), fused=True)
        for step in range(6):
            for index, weight in enumerate(weights):
                weight.grad = None if (step, index) == (2, 2) else torch.randn(5)
            divisor, skip = torch.tensor(3.0), torch.tensor(float(step == 3))
            if directly and call_adam_kernel(optimizer, divisor, skip):
                continue
            assert not (directly and step)
            optimizer.grad_scale, optimizer.found_inf = divisor, skip
            optimizer.step()
        return dict(enumerate(weights)), optimizer.state_dict()["state"]

    torch.testing.assert_close(run(True), run(False), atol=0, rtol=0)


@pytest.mark.parametrize("how", ["hook", "wrapper"])
def test_whatever_watches_an_optimizers_step_sees_each_one(how):
    calls = []

    def optimizer(model):
        made = support.adamw(model)
        if how == "hook":
            made.register_step_post_hook(lambda *_: calls.append(1))
        else:
            step = made.step
            made.step = lambda: calls.append(step())
        return made

    make_trainer(optimizer=optimizer, max_steps=4).fit()
    assert len(calls) == 4
