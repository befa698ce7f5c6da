"""Data parallelism with DeepSpeed's ZeRO, stages 0 to 3."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from deepspeed.runtime.zero.linear import zero3_linear_wrap
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from truestep.data.batches import MicroBatch
from truestep.deepspeed.common import DeepSpeed
from truestep.deepspeed.file import File
from truestep.deepspeed.partitions import fragment_of
from truestep.distributed.group import Group
from truestep.distributed.shards import LocalShards
from truestep.errors import TrainingError, UsageError
from truestep.losses.contract import Loss, as_loss
from truestep.parallel.base import factor
from truestep.parallel.ddp import replicate
from truestep.parallel.meta_init import allocate, blank_tensors, initialise, materialize
from truestep.utils.modules import on_reuse, refuse_reuse


class _Root(nn.Module):
    """Makes a whole loss function one forward pass to DeepSpeed, however it uses the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Any]) -> Any:
        return work()


class Zero(DeepSpeed):
    # Setting up

    def place(self, model: nn.Module) -> nn.Module:
        self.data = self.world
        # Stage 3 moves one parameter at a time, once the optimizers have seen their shapes.
        return model if self.file["zero_optimization"]["stage"] == 3 else super().place(model)

    def root(self, deepspeed: Any, settings: File) -> nn.Module:
        if self.stage == 3:
            self._partition_parameters(deepspeed, settings)
        if self.data.size > 1:
            replicate(self.model, self.data)
        return _Root(self.model)

    def keep_own_part(self) -> None:
        super().keep_own_part()
        self.deepspeed.enable_backward_allreduce = self.stage > 1
        self._order: list[int] = []
        for index, parameter in enumerate(self._learning if self.stage > 1 else ()):
            hook = functools.partial(_note, self._order, index)
            self.hooks.append(parameter.register_post_accumulate_grad_hook(hook))
        if self.stage == 3:
            on_reuse(self.model, refuse_reuse)

    def _partition_parameters(self, deepspeed: Any, settings: File) -> None:
        model, seed = self.model, self.config.seed
        self.blank = materialize(model, self.device, seed, model.buffers())
        for buffer in model.buffers():
            buffer.data = buffer.data.to(self.device)
        blank = blank_tensors(model)
        first: Any = None
        for parameter in model.parameters():
            if parameter.is_meta:
                allocate(parameter, self.device)
            if first is None:
                first, group = parameter, deepspeed.utils.groups._get_data_parallel_group()
                deepspeed.zero.Init(nn.ParameterList([first]), group, config_dict_or_path=settings)
            else:
                first.convert_to_zero_parameters(param_list=[parameter])
        if blank:
            self.blank |= initialise(model, {n: self._pieces(p) for n, p in blank.items()}, seed)

    def describe(self) -> str:
        ranks = f"{self.world.size} {self.device.type} rank(s)"
        offloaded = self.partitions is not None and self.partitions.offloaded
        return f"DeepSpeed ZeRO-{self.stage} on {ranks}" + ", optimizer offloaded" * offloaded

    # Passes

    def backward(self, micro_batches: list[MicroBatch], scale: float) -> list[Loss]:
        engine, learning = self.deepspeed, self.learning()
        losses: list[Loss] = []
        used: set[int] = set()
        self._order.clear()
        with self._lean_linear():
            for micro_batch in micro_batches:
                last = micro_batch is micro_batches[-1]
                engine.set_gradient_accumulation_boundary(last and self.stage > 1)
                self._is_constant, before = False, len(self._order)
                total = engine(lambda each=micro_batch: self._total(each, scale, losses))
                engine.backward(total, scale_wrt_gas=False)
                used.update(() if self._is_constant else self._order[before:])
        if self.stage > 1:
            self.take_gradients(self._unused(learning, used))
        else:
            engine.set_gradient_accumulation_boundary(True)
            self.reduce_whole_gradients(engine.allreduce_gradients)
        if self.stage == 3:  # which can only take the mean over ranks
            self.divide_gradients(1 / self.data.size)
        return losses

    def _total(self, micro_batch: MicroBatch, scale: float, losses: list[Loss]) -> Tensor:
        outputs: list[Any] = []
        with self.model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            loss = as_loss(super().apply(self.loss, micro_batch), micro_batch.size)
        if not micro_batch.is_padding:
            losses.append(loss.detached())
        if not loss.total.requires_grad:
            self._is_constant = True
            return self._zero_from(outputs)
        return loss.total * (0.0 if micro_batch.is_padding else factor(scale, loss))

    def _zero_from(self, outputs: list[Any]) -> Tensor:
        """In place of a constant loss. From stage 2, all ranks must make every backward pass."""
        zero = torch.zeros((), device=self.device, requires_grad=True).clone()
        if self.stage < 2:
            return zero
        if not outputs and self.data.size > 1:
            raise UsageError(
                f"The loss returned a constant without calling the model, but under ZeRO stage "
                f"{self.stage} all ranks must run it. Call it for every batch, or use stage 1."
            )
        tensors = (x for x in tree_leaves(outputs) if isinstance(x, Tensor) and x.requires_grad)
        return sum((tensor.sum() * 0 for tensor in tensors), zero)

    def _unused(self, learning: list[nn.Parameter], used: set[int]) -> set[nn.Parameter]:
        signature = hash(tuple(self._order)) % 2**32
        total, *users = self.data.all_reduce_ints(
            [signature, *(at in used for at in range(len(learning)))]
        )
        if total != signature * self.data.size:
            raise TrainingError(
                f"The ranks' passes used different parameters, and ZeRO stage {self.stage} "
                "matches gradients by their order alone. Use stage 1 for such a model."
            )
        return {parameter for parameter, ranks in zip(learning, users, strict=True) if not ranks}

    def apply(self, function: Callable[[Any, Any], Any], micro_batch: MicroBatch) -> Any:
        results, run = [], super().apply
        self.deepspeed(lambda: results.append(run(function, micro_batch)))
        return results[0]

    def autocast(self) -> AbstractContextManager[Any]:
        context = super().autocast()
        if self.stage == 3 and isinstance(context, torch.autocast):
            # Its cache would come to hold a copy of the whole model.
            return torch.autocast(self.device.type, context.fast_dtype, cache_enabled=False)
        return context

    def _lean_linear(self) -> AbstractContextManager[Any]:
        """torch's `linear` saves a view of the gathered weight, which would keep it in memory."""
        lean = self.file["zero_optimization"].get("memory_efficient_linear", True)
        if self.stage == 3 and lean:
            return patch.object(nn.functional, "linear", zero3_linear_wrap)
        return nullcontext()

    def rest(self) -> None:
        if self.stage == 3:
            self.deepspeed.optimizer.empty_partition_cache()

    # State

    def sharers(self) -> Group:
        return self.world if self.stage else Group()

    def parts(self) -> dict[str, Tensor]:
        if self.stage < 3:
            return super().parts()
        frozen = {name: fragment_of(p, self.data.rank).working for name, p in self._frozen.items()}
        return super().parts() | frozen

    def weights(self) -> dict[str, Any]:
        weights = super().weights()
        if self.stage < 3:
            return weights
        pieces = {id(parameter): self._pieces(parameter) for parameter in self.model.parameters()}
        return {name: pieces.get(id(value), value) for name, value in weights.items()}

    def weights_changed(self) -> None:
        super().weights_changed()
        self.rest()

    def _pieces(self, parameter: Tensor) -> LocalShards:
        fragment = fragment_of(parameter, self.data.rank)
        return fragment.pieces(fragment.working)


def _note(order: list[int], index: int, parameter: Tensor) -> None:
    order.append(index)
