import pytest
from torch.nn.utils import get_total_norm

import truestep as ts
from tests.support import loss, make_trainer, plain_loop, read_lines, tagged, tagger


def fit(depth):
    settings = {"max_steps": 1, "shuffle": False, "micro_batch_size": 3, "clip_norm": 0.01}
    make_trainer(callbacks=[ts.Norms(1, depth=depth)], **settings).fit()


@pytest.mark.parametrize(
    ("size", "depth", "modules"),
    [(1, None, "0 1 2 3"), (2, 2, "0 1.up 1.down 2.up 2.down 3"), (1, 0, "")],
)
def test_norms_are_those_of_the_unclipped_gradient_and_the_new_weights(size, depth, modules, ranks):
    ranks(size, fit, depth)

    before, after = tagger(), tagger()
    result = loss(before, tagged(21)[:8])
    (result.total / result.count).backward()
    plain_loop(after, tagged(21), 8, 1, clip_norm=0.01)
    expected = {}
    for name in ["", *modules.split()]:
        gradients = [p.grad for p in before.get_submodule(name).parameters()]
        weights = after.get_submodule(name).parameters()
        expected[f"grad_norm/{name or 'all'}"] = get_total_norm(gradients).item()
        expected[f"weight_norm/{name or 'all'}"] = get_total_norm(weights).item()
    logged = {key: x for line in read_lines() for key, x in line.items() if "_norm/" in key}
    assert logged == pytest.approx(expected, rel=1e-5)
