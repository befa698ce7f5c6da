"""FSDP2, alone, over replicas, or over tensor groups.

FSDP's root is not the model but the call of the loss function. So that function may call the
model's methods and submodules, as often as it likes, and find every weight outside a block whole.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.modules.batchnorm import _BatchNorm

from truestep.data.batches import MicroBatch
from truestep.errors import UsageError
from truestep.losses.contract import Loss
from truestep.parallel.blocks import find_blocks
from truestep.parallel.casts import casting_again
from truestep.parallel.lockstep import Lockstep
from truestep.parallel.sharded import Sharded

# A gather of fewer parameters than this costs more time than it saves memory.
_SMALLEST_BLOCK = 2**18
_SPARE_BYTES_ON_CPU = 2**26
_SPARE_SHARE_OF_A_GPU = 1 / 32


class _Root(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class FullySharded(Sharded):
    def place(self, model: nn.Module) -> nn.Module:
        super().place(model)
        # FSDP takes the first module that runs for its root, and pads the shards when it does.
        self._root._get_fsdp_state()._lazy_init()
        self._guarded: set[Tensor] = set()
        self._used: set[Tensor] = set()
        self._inside = False
        self._none_unused = torch.zeros(len(list(model.parameters())), device=self.device)
        whole = sum(
            parameter.numel() * parameter.element_size() for parameter in model.parameters()
        )
        self._has_room = whole / self.mesh.tensor.size <= _spare_bytes(self.device)
        routed = functools.partial(self._call_model, model.forward)
        model.forward = functools.update_wrapper(routed, model.forward, updated=())
        return model

    def shard(self, model: nn.Module) -> None:
        blocks = _untied(find_blocks(model, self.config.parallel.wrap, _SMALLEST_BLOCK), model)
        # Synchronising a BatchNorm layer changes its class, and so does FSDP.
        self._blocks = {name: x for name, x in blocks.items() if not isinstance(x, _BatchNorm)}
        self._scalars = [parameter for parameter in model.parameters() if not parameter.ndim]
        self._root: Any = _Root(model)
        self._units: list[Any] = [*reversed(self._blocks.values()), self._root]
        for unit in self._units:
            fully_shard(unit, mesh=self.mesh.for_sharding, ignored_params=set(self._scalars))
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if group := unit._get_fsdp_state()._fsdp_param_group:
                group.post_backward = functools.partial(self._reduce, group, group.post_backward)
        self._lockstep = Lockstep(self._blocks, self.data, self.device)

    def describe(self) -> str:
        shards, parts = self.mesh.shards, self.mesh.tensor.size
        sizes = {"replicas": self.data.size // shards, "shards": shards, "tensor parts": parts}
        grid = " × ".join(f"{size} {name}" for name, size in sizes.items() if size > 1)
        name = "FSDP" if self.config.parallel.engine == "fsdp" else "tensor parallelism with DDP"
        count = len(self._blocks)
        return f"{name} on {self.world.size} {self.device.type} ranks ({grid}; {count} blocks)"

    # A step

    def backward(self, micro_batches: list[MicroBatch], scale: float) -> list[Loss]:
        self._used.clear()
        for parameter in self._parameters:
            unguarded = parameter.requires_grad and parameter not in self._guarded
            if unguarded and isinstance(parameter, DTensor):
                self._guarded.add(parameter)
                parameter.register_hook(_refuse_use_of_a_shard)  # type: ignore[no-untyped-call]
        return super().backward(micro_batches, scale)

    def before_pass(self, last: bool) -> None:
        """Replicas always wait for the last pass. Shards do if the whole gradient fits easily."""
        reduces = last or not self._has_room
        for unit in self._units:
            unit.set_requires_gradient_sync(reduces, recurse=False)
            unit.set_requires_all_reduce(last, recurse=False)
            unit.set_reshard_after_backward(reduces, recurse=False)

    def apply(self, function: Callable[[Any, Any], Any], micro_batch: MicroBatch) -> Any:
        return self._as_root(functools.partial(super().apply, function, micro_batch))

    @contextmanager
    def autocast(self) -> Iterator[None]:
        casts = self.config.precision != "fp32" and self._blocks
        with super().autocast(), casting_again() if casts else nullcontext():
            yield

    def differentiate(self, total: Tensor) -> None:
        super().differentiate(total if isinstance(total, DTensor) else total + self._thread)

    def rest(self) -> None:
        for unit in self._units:
            unit.reshard()

    def sum_over_data(self, totals: Tensor) -> Tensor:
        """One collective carries the totals, the scalars' gradients and who left out what."""
        scalars = [p for p in self._scalars if p.requires_grad]
        self._used.update(p for p in scalars if p.grad is not None)
        unused = [p.requires_grad and p not in self._used for p in self._parameters]
        marks = self._none_unused.new_tensor(unused) if any(unused) else self._none_unused
        own = [
            (p.grad if self.reports and p.grad is not None else torch.zeros_like(p)).view(1)
            for p in scalars
        ]
        sums = super().sum_over_data(torch.cat([totals, marks, *own]))
        totals, marks, summed = sums.split([len(totals), len(marks), len(scalars)])
        for parameter, gradient in zip(scalars, summed, strict=True):
            parameter.grad = gradient.to(parameter.dtype, copy=True)
        if any(unused):  # a parameter that no rank used has no gradient, as on one process
            for parameter, ranks in zip(self._parameters, marks.tolist(), strict=True):
                if ranks == self.world.size:
                    parameter.grad = None
        return totals

    def parameters(self) -> dict[str, nn.Parameter]:
        self.rest()
        return super().parameters()

    def weights_changed(self) -> None:
        self.rest()

    @_disable_dynamo
    def _reduce(self, group: Any, post_backward: Callable[[], None], *_: object) -> None:
        """FSDP sends only the gradients that exist, so every rank must have them all."""
        for held in group.fsdp_params if group.reduce_grads else ():
            whole = getattr(held, "_unsharded_param", None)
            if whole is not None and whole.grad is not None:
                self._used.add(held.sharded_param)
            elif whole is not None and held.sharded_param.requires_grad:
                whole.grad = torch.zeros_like(whole)
        post_backward()

    def _as_root(self, call: Callable[[], Any]) -> Any:
        results: list[Any] = []

        def work() -> Tensor:
            self._lockstep.begin()
            results.append(result := call())
            return self._lockstep.end(result.total if isinstance(result, Loss) else result)

        self._inside = True
        try:
            self._thread = self._root(work)
        except Exception as error:
            if hasattr(self._root, "reset_iter_state"):  # new in torch 2.13
                self._root.reset_iter_state()
            if "mixed torch.Tensor and DTensor" in str(error):
                _refuse_use_of_a_shard(cause=error)
            raise
        finally:
            self._inside = False
        return results[0]

    def _call_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Lets a callback, or a script after `fit`, call the model itself on all ranks."""
        if self._inside:
            return forward(*args, **kwargs)
        with torch.no_grad():
            output = self._as_root(functools.partial(forward, *args, **kwargs))
        self.rest()
        return output


def _untied(blocks: dict[str, nn.Module], model: nn.Module) -> dict[str, nn.Module]:
    """A block that shares a weight with a module outside it is left to the unit around both."""

    def uses(module: nn.Module) -> Counter[Tensor]:
        return Counter(p for _, p in module.named_parameters(remove_duplicate=False))

    everywhere = uses(model)
    copies = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    return {
        name: block
        for name, block in blocks.items()
        if all(count * copies[block] == everywhere[p] for p, count in uses(block).items())
    }


def _spare_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        return _SPARE_BYTES_ON_CPU
    return float(torch.cuda.get_device_properties(device).total_memory) * _SPARE_SHARE_OF_A_GPU


def _refuse_use_of_a_shard(*_: object, cause: Exception | None = None) -> NoReturn:
    raise UsageError(
        "A sharded block's weight was used outside that block's forward(), the only place where "
        "it is whole. Call the block itself, or set parallel.wrap to other blocks, or to [] for "
        "none. For a penalty on weights, use the optimizer's weight_decay."
    ) from cause
