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


def step_once(optimizer, gradient, grad_scale=1.0):
    optimizer.param_groups[-1]["params"][0].grad = gradient
    OptimizerStepper(optimizer, None).step(grad_scale, torch.tensor(0.0), None)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Adagrad"])
def test_the_optimizers_settings_are_left_as_the_user_made_them(name):
    kind, weight = getattr(torch.optim, name), nn.Parameter(torch.ones(5))
    optimizer, untouched = kind([weight]), kind([weight])
    step_once(optimizer, torch.ones(5))
    assert optimizer.defaults == untouched.defaults
    assert optimizer.state_dict()["param_groups"] == untouched.state_dict()["param_groups"]
    assert not hasattr(optimizer, "grad_scale")


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_gradient_that_is_laid_out_unlike_its_parameter_gives_the_same_step(name):
    weight, expected = nn.Parameter(torch.ones(3, 4)), nn.Parameter(torch.ones(3, 4))
    expected.grad = torch.randn(4, 3).t()
    getattr(torch.optim, name)([expected], lr=0.1).step()
    step_once(getattr(torch.optim, name)([weight], lr=0.1), expected.grad.clone())
    torch.testing.assert_close(weight, expected, atol=1e-6, rtol=0)


def test_a_group_that_is_added_later_need_not_suit_the_fused_kernel():
    optimizer = torch.optim.Adam([nn.Parameter(torch.ones(2))], lr=0.5)
    stepper = OptimizerStepper(optimizer, None)
    weight = nn.Parameter(torch.ones(2, dtype=torch.complex64))
    optimizer.add_param_group({"params": [weight]})
    weight.grad = torch.full_like(weight, 1 + 1j)
    stepper.step(1.0, torch.tensor(0.0), None)
    torch.testing.assert_close(weight.detach(), torch.full_like(weight, 0.5 - 0.5j))


def test_a_wrapper_around_step_sees_divided_gradients():
    weight, seen = nn.Parameter(torch.ones(2)), []
    optimizer = torch.optim.Adam([weight])
    step = optimizer.step
    optimizer.step = lambda: (seen.append(weight.grad.tolist()), step())
    step_once(optimizer, torch.full((2,), 8.0), torch.tensor(4.0))
    assert seen == [[2.0, 2.0]]


def test_the_closures_gradients_are_clipped_by_value():
    weight = nn.Parameter(torch.zeros(1))

    def closure():
        weight.grad = torch.full((1,), 100.0)
        return weight.detach().sum()

    optimizer = torch.optim.LBFGS([weight], lr=1, max_iter=1)
    OptimizerStepper(optimizer, 0.25).step(1.0, torch.tensor(0.0), closure)
    assert weight.item() == -0.25


def test_sparse_gradients_take_the_unfused_step_for_that_step_alone():
    weight = nn.Parameter(torch.zeros(3))
    optimizer, fused = torch.optim.SGD([weight], lr=1.0), []
    optimizer.register_step_pre_hook(lambda *_: fused.append(optimizer.param_groups[0]["fused"]))
    stepper = OptimizerStepper(optimizer, None)
    for gradient in (torch.ones(3).to_sparse(), torch.ones(3)):
        weight.grad = gradient
        stepper.step(2.0, torch.tensor(0.0), None)
    assert weight.tolist() == [-1.0] * 3
    assert fused == [None, True]
