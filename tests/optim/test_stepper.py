"""`OptimizerStepper` against the optimizer's own `step`."""

import pytest
import torch
from torch import nn

from truestep.optim.optimizers import OptimizerStepper


@pytest.mark.parametrize("grad_scale", [1.0, 4.0, torch.tensor(4.0)], ids=str)
@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad", "RMSprop"])
def test_the_scale_may_be_a_float_or_a_tensor(name, grad_scale):
    weight, expected = nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(5))
    optimizer, plain = (getattr(torch.optim, name)([p], lr=0.1) for p in (weight, expected))
    stepper = OptimizerStepper(optimizer, None)
    for step in range(4):
        expected.grad = torch.randn(5)
        weight.grad = expected.grad * grad_scale
        stepper.step(grad_scale, torch.tensor(float(step == 1)), None)
        if step != 1:
            plain.step()
    torch.testing.assert_close(weight, expected, atol=1e-6, rtol=0)
