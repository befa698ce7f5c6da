"""What DeepSpeed's two engines share: its gradients, and state under the model's own names.

DeepSpeed partitions, gathers, reduces and offloads. Weighting, precision, clipping, the skip and
the optimizer stay the trainer's, so they are as on any other engine. DeepSpeed sees an fp32 model.
"""

import weakref
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep.deepspeed import sections
from truestep.deepspeed.file import File, read_file
from truestep.deepspeed.library import Idle, engine_settings, starting
from truestep.deepspeed.partitions import ParameterPartitions, Partitions
from truestep.deepspeed.updating import FragmentStepper
from truestep.errors import UsageError
from truestep.optim.optimizers import OptimizerSource, OptimizerStepper
from truestep.parallel.base import SchedulerSource
from truestep.parallel.parted import Parted
from truestep.parallel.sharded_optimizers import is_elementwise, works_by_matrix
from truestep.utils.modules import on_reuse


class DeepSpeed(Parted):
    partitions: Partitions | None = None
    """None at ZeRO stage 0, where every rank updates everything."""

    # Setting up

    @cached_property
    def file(self) -> File:
        return read_file(self.config)

    def set_optimizers(self, source: OptimizerSource | None) -> None:
        super().set_optimizers(source or sections.optimizer_from(self.file))

    def scheduler(self, given: SchedulerSource | None) -> SchedulerSource | None:
        return sections.scheduler_from(self.file, given)

    def keep_own_part(self) -> None:
        file = self.file
        self.stage: int = file["zero_optimization"]["stage"]
        sections.check_optimizers(file, self.optimizers)
        if self.stage:
            _check_can_partition(self.model, self.optimizers, file)
        with starting(self.world, self.device) as deepspeed:
            settings = engine_settings(deepspeed, file, self.model)
            root = self.root(deepspeed, settings)
            if not any(parameter.requires_grad for parameter in root.parameters()):
                root.spare = nn.Parameter(torch.zeros(1, device=self.device))  # DeepSpeed needs one
            self._learning = [p for p in root.parameters() if p.requires_grad]
            self.deepspeed, *_ = deepspeed.initialize(
                model=root, optimizer=Idle(self._learning), config=settings
            )
        self._frozen = {name: p for name, p in self.parameters().items() if not p.requires_grad}
        self._has_gradients = False
        if self.stage:
            kind = ParameterPartitions if self.stage == 3 else Partitions
            self.partitions = kind(self.deepspeed.optimizer, self.data.rank)
            self._parameters = [each.master for each in self.partitions.fragments.values()]  # type: ignore[misc]
        # DeepSpeed's hooks would take the gradients of whatever trains this model next.
        self.hooks: list[Any] = []
        release = weakref.finalize(self, _release, self.deepspeed, self.hooks)
        release.atexit = False
        on_reuse(self.model, release)

    def root(self, deepspeed: Any, settings: File) -> nn.Module:
        """The module that DeepSpeed's engine wraps."""
        raise NotImplementedError

    def make_updaters(self) -> list[OptimizerStepper]:
        if self.partitions is None:
            return super().make_updaters()
        clip, fragments = self.config.clip_value, self.partitions.fragments
        return [FragmentStepper(optimizer, clip, fragments) for optimizer in self.optimizers]

    # A step

    def learning(self) -> list[nn.Parameter]:
        """The parameters whose gradients DeepSpeed reduces."""
        if not self.stage:
            return [p for p in self.deepspeed.module.parameters() if p.requires_grad]
        for name, parameter in self._frozen.items():
            if parameter.requires_grad:
                raise UsageError(
                    f"{name} was frozen when ZeRO made its partitions, so it cannot be trained "
                    "now. Build the trainer with it thawed, and freeze it in a callback."
                )
        return self._learning

    def reduce_whole_gradients(self, reduce: Callable[[], None]) -> None:
        """Stages 0 and 1, after the last pass. DeepSpeed needs every rank to have all gradients."""
        learning = self.learning()
        used = self.data.all_reduce_ints([parameter.grad is not None for parameter in learning])
        for parameter in learning:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if self.stage:
            self.deepspeed.optimizer.setup_buckets()
        reduce()
        self.take_gradients({p for p, ranks in zip(learning, used, strict=True) if not ranks})

    def take_gradients(self, unused: set[nn.Parameter]) -> None:
        """A parameter that no rank used has no gradient, as on one process."""
        self._has_gradients = True
        if self.partitions is None:
            for parameter in unused:
                parameter.grad = None
            return
        if self.partitions.offloaded and self.device.type != "cpu":
            torch.accelerator.synchronize()  # the copies to the host may be under way
        fragments = self.partitions.fragments.items()
        for (held, fragment), gradient in zip(fragments, self.partitions.gradients(), strict=True):
            fragment.master.grad = None if held in unused else gradient

    def divide_gradients(self, divisor: Tensor | float) -> None:
        offloaded = self.partitions is not None and self.partitions.offloaded
        super().divide_gradients(float(divisor) if offloaded else divisor)

    def discard(self) -> None:
        super().discard()
        if self._has_gradients:
            self._has_gradients = False
            self.finish_step()

    def finish_step(self) -> None:
        """DeepSpeed sends out the master weights as they now are, and frees its gradients."""
        self.deepspeed.step()

    # State

    def parts(self) -> dict[str, Tensor]:
        if self.partitions is None:
            return super().parts()
        fragments, partitioned = self.partitions.fragments, set(self._learning)
        return {
            name: fragments[p].master if p in fragments else p
            for name, p in self.parameters().items()
            if p in fragments or (p not in partitioned and self.data.rank == 0)
        }

    def weights_changed(self) -> None:
        if self.partitions is not None and self.partitions.offloaded:
            for fragment in self.partitions.fragments.values():
                fragment.master.copy_(fragment.working)

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        if self.partitions is None:
            return super().optimizer_state()
        names: dict[Tensor, str] = {p: name for name, p in self.parameters().items()}
        updaters: list[Any] = self._updaters
        return {names[p]: state for each in updaters for p, state in each.state().items()}

    def load_optimizer_state(self, stored: Mapping[str, Mapping[str, Any]]) -> None:
        if self.partitions is None:
            return super().load_optimizer_state(stored)
        updaters: list[Any] = self._updaters
        for updater in updaters:
            updater.load(
                {p: stored[name] for name, p in self.parameters().items() if name in stored}
            )
        return None


def _release(engine: Any, hooks: list[Any]) -> None:
    engine.destroy()
    for hook in hooks:
        hook.remove()


def _check_can_partition(model: nn.Module, optimizers: list[Optimizer], file: File) -> None:
    cure = "or use ZeRO stage 0"
    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (
            module.sparse or module.max_norm
        ):
            raise UsageError(
                f"ZeRO cannot partition {name}, an embedding with sparse or max_norm set. "
                f"Leave that out, {cure}."
            )
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dtype != torch.float32:
            raise UsageError(
                f"ZeRO keeps fp32 weights, but {name} is {parameter.dtype}. Cast it, {cure}."
            )
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if works_by_matrix(optimizer) or name in ("LBFGS", "SparseAdam"):
            raise UsageError(
                f"{name} needs whole parameters, and ZeRO cuts them anywhere. "
                f"Choose an optimizer such as AdamW, {cure}."
            )
        if not is_elementwise(optimizer) and not file.get("zero_allow_untested_optimizer"):
            raise UsageError(
                f"ZeRO suits only an optimizer that treats each element by itself. If {name} "
                'does, set "zero_allow_untested_optimizer": true in DeepSpeed\'s configuration.'
            )
