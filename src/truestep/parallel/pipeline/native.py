"""A pipeline on `torch.distributed.pipelining`, with or without replicas."""

from typing import Any

from torch import Tensor

from truestep.data.batches import MicroBatch
from truestep.losses.contract import Loss
from truestep.parallel.ddp import Reducer
from truestep.parallel.pipeline.schedule import Passes
from truestep.parallel.pipeline.staged import Staged, inputs_of


class Pipeline(Staged):
    def keep_own_part(self) -> None:
        super().keep_own_part()
        self._reducer = None
        if self.data.size > 1:
            self._reducer = Reducer(self.model, self.data, self.bucket_channel())

    def describe(self) -> str:
        order = {"1f1b": "1F1B", "gpipe": "GPipe"}[self.config.parallel.pipeline_schedule]
        return f"{order} pipeline of {self.describe_stages()}"

    def backward(self, micro_batches: list[MicroBatch], scale: float) -> list[Loss]:
        losses: list[Loss] = []

        def forward(index: int, carried: Any) -> Any:
            micro_batch = micro_batches[index]
            self.enter(micro_batch)
            with self.autocast():
                outputs = self.run_stage((inputs_of(micro_batch),) if carried is None else carried)
                return self.weigh(outputs, micro_batch, scale, losses) if self.reports else outputs

        assert self.link is not None
        passes = Passes(self.stages, self.link, forward, self.before_pass)
        passes.run(self.config.parallel.pipeline_schedule, len(micro_batches))
        return losses

    def before_pass(self, last: bool) -> None:
        if self._reducer:
            self._reducer.arm(last)

    def synchronise(self, totals: Tensor) -> Tensor:
        if self._reducer:
            totals = self._reducer.finish(totals)
        self.sum_tied_gradients()
        return self.sum_over_stages(totals)
