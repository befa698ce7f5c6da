"""The old engine's surface over the new engines, until the trainer uses the protocol."""
# mypy: ignore-errors

from contextlib import contextmanager
from typing import NamedTuple

import torch

from truestep.distributed.shards import LocalShards, TensorOrShards
from truestep.parallel import build, grads
from truestep.parallel.buffers import Buffers


class Learned(NamedTuple):
    losses: list
    norm: torch.Tensor
    skipped: torch.Tensor


class Engine:
    def __init__(self, model, loss, config, world, device):
        self.config = build.resolve_config(config, model, world, device)
        self.model, self.world, self.device = model, world, device
        self.loss = build.prepare_loss(loss, self.config)
        self.before_write = lambda: None

    def set_optimizers(self, source):
        self.new = new = build.build_engine(
            self.model, source, self.config, self.world, self.device, lambda: None
        )
        self.model, self.optimizers, self.data = new.model, new.optimizers, new.dims.batch
        self.reports, self.min_micro_batches = new.dims.contributes_loss, new.dims.min_micro_batches
        self.params, self.buffers = list(new.params.values()), Buffers(new.model, self.data)
        self.divisor = 1.0

    @property
    def seed_rank(self):
        return self.new.dims.seed_rank if self.model.training else self.data.rank

    def scheduler(self, given):
        return build.resolve_scheduler(self.config, given)

    def describe(self):
        return self.new.dims.description

    def perform(self, data, learn, alone):
        return learn(data)

    def backward(self, micro_batches, scale):
        return self.new.forward_backward(self.loss, micro_batches, self.params, lambda _: scale)

    def apply(self, function, micro_batch):
        return self.new.forward(function, [micro_batch])[0]

    def rest(self):
        pass

    def synchronise(self, totals):
        return self.new.reduce_gradients(self.params, totals)

    def dense_gradients(self):
        return grads.dense_grads(self.new, self.params)

    def has_gradients(self):
        return grads.has_grads(self.new, self.params)

    def gradient_norm(self):
        return grads.grad_norm(self.new, self.params)

    def divide_gradients(self, divisor):
        grads.divide_grads(self.new, self.params, divisor)

    def update(self, divisor, skip, reevaluate):
        self.new.optimizer_step(self.optimizers, divisor, skip, reevaluate)

    def discard(self):
        self.new.zero_grad(self.params)

    def parameters(self):
        return self.new.params

    def weights(self):
        return self.new.state_dict(optimizer=False)["model"]

    def load_weights(self, source):
        self.before_write()
        self.new.load_state_dict({"model": source})

    @contextmanager
    def using(self, weights):
        own = {
            name: LocalShards.of(value).map(torch.clone)
            for name, value in self.weights().items()
            if name in weights and isinstance(value, TensorOrShards)
        }
        try:
            self.load_weights(weights)
            yield
        finally:
            self.load_weights(own)

    def optimizer_state(self):
        return self.new.state_dict()["optimizer"]

    def load_optimizer_state(self, stored):
        self.new.load_state_dict({"model": self.weights(), "optimizer": stored})

    def norms(self, kind):
        self.new.grad_scale = self.divisor
        return self.new.norms(kind)

    def __getattr__(self, name):
        return getattr(vars(self)["new"], name)
