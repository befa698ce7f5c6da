"""What saving and resuming cost: the stall beside peers, memory, many tensors, a late resume."""

import dataclasses
import gc
import re
import statistics
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from benchmarks import harness
from truestep.checkpoint.export import export_weights
from truestep.checkpoint.inspection import inspect_run

SAVES = 3
WIDTH = 1024


class Layers(nn.Module):
    def __init__(self, count, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(count))

    def forward(self, x):
        return {"loss": sum(layer(x).square().mean() for layer in self.layers)}


def adamw(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)


def trainer_for(model, folder, callbacks, **config):
    return ts.Trainer(
        model,
        TensorDataset(torch.ones(64, model.layers[0].in_features)),
        loss=lambda model, batch: model(batch[0])["loss"],
        optimizer=adamw,
        callbacks=callbacks,
        config={"run_dir": folder, "max_steps": 10**6, "device": OPTIONS.device, **config},
    )


def now():
    """Work on a side stream is not waited for: it does not hold training up."""
    if torch.cuda.is_initialized():
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


def timed(work):
    began = now()
    work()
    return now() - began


class PeakMemory:
    """How far the process's resident memory has risen above its level at the start."""

    def __init__(self):
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        self._start = self._read("VmRSS")

    def rise(self):
        return self._read("VmHWM") - self._start

    def _read(self, field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def writers():
    return [thread for thread in threading.enumerate() if thread.name == "truestep-save"]


class Saves(ts.Callback):
    """Saves a few times, with quiet steps in between, and times the stalls and the steps."""

    def __init__(self):
        self.stalls, self.steps, self._quiet = [], {False: [], True: []}, 0

    def on_step_start(self, trainer):
        self._beside, self._began = bool(writers()), now()

    def on_step_end(self, trainer):
        if trainer.step == 1:
            self.memory = PeakMemory()
        else:
            self.steps[self._beside].append(now() - self._began)
        self._quiet = 0 if self._beside else self._quiet + 1
        if self._quiet < 2:
            return
        if len(self.stalls) == SAVES:
            trainer.request_stop()
        else:
            self._quiet = 0
            trainer.request_save()

    def on_save_start(self, trainer):
        if not self.stalls:
            self.memory_of_steps = self.memory.rise()
        self._began = now()

    def on_save_end(self, trainer):
        self.stalls.append(now() - self._began)


def ours(model, folder):
    trainer_for(model, folder, [saves := Saves()]).fit()
    quiet, beside = (statistics.mean(saves.steps[key] or [0]) for key in (False, True))
    memory = saves.memory.rise() - saves.memory_of_steps
    return {"stalls": saves.stalls, "memory": memory, "quiet": quiet, "beside": beside}


def repeat(save, settle=lambda started: None):
    """`settle` waits, untimed, for what `save` left running."""
    memory, stalls = PeakMemory(), []
    for _ in range(SAVES):
        began = now()
        started = save()
        stalls.append(now() - began)
        settle(started)
    return {"stalls": stalls, "memory": memory.rise()}


def stepped(model):
    optimizer = adamw(model.to(OPTIONS.device))
    model(torch.randn(2, WIDTH, device=OPTIONS.device))["loss"].backward()
    optimizer.step()
    return optimizer


def state_of(model):
    return {"model": model.state_dict(), "optimizer": stepped(model).state_dict()}


def memory_copy(model, folder):
    state = state_of(model.to(OPTIONS.device))
    sources = [*state["model"].values()]
    sources += [x for each in state["optimizer"]["state"].values() for x in each.values()]
    buffers = []

    def copy():
        if not buffers:
            buffers.extend(torch.empty(x.shape, pin_memory=x.is_cuda) for x in sources)
        for buffer, source in zip(buffers, sources, strict=True):
            buffer.copy_(source, non_blocking=True)

    return repeat(copy)


def torch_save(model, folder):
    state = state_of(model.to(OPTIONS.device))
    return repeat(lambda: torch.save(state, folder / "state.pt"))


def dcp_async(model, folder):
    import torch.distributed.checkpoint as dcp

    state = state_of(model.to(OPTIONS.device))
    save = partial(dcp.async_save, state, checkpoint_id=folder, no_dist=True)
    return repeat(save, lambda future: future.result())


def lightning(model, folder, background=False):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(batch)["loss"]

        def configure_optimizers(self):
            return adamw(self.model)

        def on_train_end(self):  # before Lightning moves the state off the device
            save = partial(self.trainer.save_checkpoint, folder / "state.ckpt")
            self.result = repeat(save, lambda _: plugins and plugins[0].teardown())

    plugins = [pl.plugins.io.AsyncCheckpointIO()] if background else []
    harness.quieten()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    pl.Trainer(
        accelerator=OPTIONS.device,
        devices=1,
        max_steps=1,
        plugins=plugins,
        enable_model_summary=False,
        **quiet,
    ).fit(module := Module(), DataLoader(torch.randn(2, WIDTH)))
    return module.result


def transformers_trainer(model, folder):
    import transformers

    arguments = transformers.TrainingArguments(
        folder, max_steps=1, save_strategy="no", report_to=[], use_cpu=OPTIONS.device == "cpu"
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"x": torch.randn(WIDTH)}])
    trainer.remove_callback(transformers.ProgressCallback)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return repeat(lambda: trainer._save_checkpoint(model, None))  # what `save_steps` calls


def accelerate_loop(model, folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=OPTIONS.device == "cpu")
    accelerator.prepare(model, stepped(model))
    return repeat(lambda: accelerator.save_state(folder))


def in_new_folder(measure, *args):
    with tempfile.TemporaryDirectory() as folder:
        return measure(*args, Path(folder))


def pick(results, read):
    return {name: [read(result) for result in each] for name, each in results.items()}


def warm_stall(result):
    return statistics.mean(result["stalls"][1:SAVES])


def large_state():
    count = max(1, round(OPTIONS.megabytes * 1e6 / (3 * 4 * WIDTH**2)))
    size = 3 * 4 * WIDTH**2 * count

    def contender(measure):
        return lambda: in_new_folder(measure, Layers(count, WIDTH))

    def adapter(model, folder):
        model.layers[1:].requires_grad_(False)
        return ours(model, folder)

    measures = {
        "truestep": ours,
        "one memory copy": memory_copy,
        "torch.save": torch_save,
        "dcp.async_save": dcp_async,
        "Lightning": lightning,
        "Lightning, AsyncCheckpointIO": partial(lightning, background=True),
        "transformers": transformers_trainer,
        "Accelerate": accelerate_loop,
        "truestep, all but one layer frozen": adapter,
    }
    results = harness.interleave({n: contender(m) for n, m in measures.items()}, OPTIONS.rounds)
    title = f"{size / 1e9:.2f} GB of weights and AdamW state"
    show = partial(harness.table, unit="ms", scale=1e3, digits=1)
    show(f"Stall of a save: {title}", pick(results, warm_stall))
    show("Stall of a process's first save", pick(results, lambda result: result["stalls"][0]))
    memory = pick(results, lambda result: result["memory"] / size)
    harness.table("Rise in peak host memory", memory, "copies of the state", digits=2)
    steps = {key: [each[key] for each in results["truestep"]] for key in ("quiet", "beside")}
    show("A step with no write, and beside one", steps, ours="quiet")


class StopOnceLoaded(ts.Callback):
    def on_fit_start(self, trainer):
        self.time = now()
        trainer.request_stop()


def many_tensors():
    def measure(count, folder):
        saves = Saves()
        trainer_for(Layers(count, 4), folder, [saves], batch_size=1).fit()
        resumed = trainer_for(Layers(count, 4), folder, [loaded := StopOnceLoaded()], batch_size=1)
        began = now()
        resumed.fit()
        return {
            "stall": statistics.mean(saves.stalls[1:SAVES]),
            "resume": loaded.time - began,
            "load_weights": timed(lambda: ts.load_weights(folder)),
            "export": timed(lambda: export_weights(folder, folder / "model.safetensors")),
            "inspect": timed(lambda: inspect_run(folder)),
        }

    counts = {f"{n:,} parameters": n for n in (OPTIONS.tensors // 10, OPTIONS.tensors)}
    contenders = {name: partial(in_new_folder, measure, n) for name, n in counts.items()}
    results = harness.interleave(contenders, OPTIONS.rounds)
    for key in next(iter(results.values()))[0]:
        values = pick(results, lambda result, key=key: result[key])
        title = f"Many tensors, each with AdamW's three more: {key}"
        harness.table(title, values, "ms", scale=1e3, digits=1, ours=next(iter(counts)))


class Generated:
    def __len__(self):
        return 100_000_000

    def __getitem__(self, index):
        return torch.full((4,), index / len(self))


class StopAs(ts.Callback):
    """Stops after one step, as if it had been `step`, since a million of them take too long."""

    def __init__(self, step=None):
        self.step = step

    def on_step_end(self, trainer):
        self.reached, progress = now(), trainer._run.progress
        if self.step:
            offset = self.step * trainer.config.batch_size
            progress.step = self.step
            progress.position = dataclasses.replace(progress.position, offset=offset)
        trainer.request_stop()


def late_resume():
    def first_step(folder, callback):
        began = now()
        result = ts.Trainer(
            Layers(2, 4),
            Generated(),
            loss=lambda model, batch: model(batch)["loss"],
            optimizer=adamw,
            callbacks=[callback],
            config={"run_dir": folder, "batch_size": 64, "max_epochs": 1, "device": OPTIONS.device},
        ).fit()
        return result.step, callback.reached - began

    def resume(step, folder):
        first_step(folder, StopAs(step))
        reached, seconds = first_step(folder, StopAs())
        assert reached == step + 1
        return seconds

    contenders = {f"step {n:,}": partial(in_new_folder, resume, n) for n in (10, 1_000_000)}
    results = harness.interleave(contenders, 4 * OPTIONS.rounds)
    title = "From Trainer() to the end of a resumed run's first step, on 100 million samples"
    harness.table(title, results, "ms", scale=1e3, digits=1, ours="step 10")


PARTS = {"large": large_state, "many": many_tensors, "resume": late_resume}

if __name__ == "__main__":
    OPTIONS = harness.arguments(__doc__, megabytes=1000, tensors=10_000, parts=list(PARTS))
    for part in OPTIONS.parts:
        PARTS[part]()
