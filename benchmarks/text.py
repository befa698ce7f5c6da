"""Text of varying length, beside transformers' Trainer: fine-tuning, evaluation and prediction.

Speed depends on shapes alone, so nothing is downloaded: the models are distilgpt2 and DistilBERT
with random weights, and the tokens are random, with the lengths of real data sets.
"""

import multiprocessing
import resource
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import transformers

import truestep as ts
from benchmarks import contenders, harness

PAD = 0
# Lengths in tokens at these percentiles, for qa-feedback's prompts and answers, and for SST-2.
PERCENTILES = [0, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 98, 99, 100]
PROMPTS = [9, 9, 9, 10, 10, 10, 11, 11, 12, 12, 14, 15, 17, 18, 19]
ANSWERS = [12, 38, 47, 61, 70, 79, 88, 95, 105, 116, 134, 155, 175, 182, 190]
SENTENCES = [3, 4, 4, 6, 7, 8, 10, 13, 16, 20, 27, 33, 40, 45, 65]


@dataclass
class Task:
    causal: bool
    batch_size: int
    device: str
    warm_up: int
    steps: int

    def model(self):
        contenders.start_afresh()
        if self.causal:
            return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
        return transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig())

    def samples(self, count):
        random = np.random.default_rng(0)

        def tokens(lengths):
            length = round(np.interp(random.uniform(0, 100), PERCENTILES, lengths))
            return random.integers(1, 30_000, length).tolist()

        if not self.causal:
            return [{"input_ids": tokens(SENTENCES), "labels": n % 2} for n in range(count)]
        pairs = ((tokens(PROMPTS), tokens(ANSWERS)) for _ in range(count))
        return [{"input_ids": p + a, "labels": [-100] * len(p) + a} for p, a in pairs]

    def settings(self):
        precision = "fp32" if self.device == "cpu" else "bf16"
        return {"batch_size": self.batch_size, "device": self.device, "precision": precision}


class TokenWatch(harness.Stopwatch):
    """Also counts the real tokens of the timed steps, as they are collated."""

    def __init__(self, task):
        super().__init__(task.warm_up, task.steps)
        self._batch_size, self._device, self._lengths = task.batch_size, task.device, {}

    def note(self, samples):
        # Count each sample once, since the split check collates the first ones several times.
        self._lengths |= {tuple(each["input_ids"]): len(each["input_ids"]) for each in samples}
        return samples

    def tick(self):
        super().tick()
        if self._device == "cpu":  # at a step's end, so that a final save is left out
            self._peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        elif self._ticks == self.total:
            self._peak = torch.cuda.max_memory_allocated() / 2**20

    @property
    def result(self):
        """Real tokens a second, and peak MiB."""
        lengths = list(self._lengths.values())
        timed = lengths[self.warm_up * self._batch_size : self.total * self._batch_size]
        return sum(timed) / self.steps / self.seconds_a_step, self._peak


def padded(samples):
    """What transformers' own padding collators give, without their tokenizer."""

    def pad(name, value):
        rows = [torch.tensor(sample[name]) for sample in samples]
        if not rows[0].ndim:
            return torch.stack(rows)
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)

    tokens = pad("input_ids", PAD)
    return {
        "input_ids": tokens,
        "attention_mask": (tokens != PAD).long(),
        "labels": pad("labels", -100),
    }


def train_truestep(task, compile=False):
    class Collator(ts.TokenCollator):
        def __call__(self, samples):
            return super().__call__(watch.note(samples))

    watch = TokenWatch(task)
    collate = Collator(PAD, pack=task.causal, multiple=16 if compile else 1)
    settings = {"collate": collate, "compile": compile, **task.settings()}
    contenders.fit(task.model(), task.samples(2048), watch, **settings)
    return watch.result


def train_transformers(task, flattened=False, **settings):
    model = task.model()
    model.config.use_cache = False
    watch = TokenWatch(task)
    chosen = transformers.DataCollatorWithFlattening() if flattened else padded

    def collate(samples):
        return chosen(watch.note(samples))

    data, bf16 = task.samples(2048), task.device != "cpu"
    with contenders.hugging_face(
        model, data, collate, task, watch, bf16=bf16, **settings
    ) as trainer:
        trainer.train()
    return watch.result


def infer(task, ours, predicts):
    """Real tokens a second over a whole pass, after a short one to warm up."""
    model, data = (
        task.model(),
        task.samples(task.steps * task.batch_size * (1 if task.causal else 3)),
    )

    def timed(run):
        run(data[: task.batch_size // 4])
        began = time.perf_counter()
        run(data)
        return sum(len(each["input_ids"]) for each in data) / (time.perf_counter() - began)

    if ours:
        collate = ts.TokenCollator(PAD, pack=task.causal)
        trainer = ts.Trainer(model, collate=collate, config=task.settings())
        return timed(trainer.predict if predicts else trainer.evaluate)
    watch, bf16 = harness.Stopwatch(0, 1), task.device != "cpu"
    with contenders.hugging_face(model, data, padded, task, watch, bf16=bf16) as trainer:
        return timed(trainer.predict if predicts else trainer.evaluate)


def with_own_peak(run, device):
    """On a CPU this runs in a new process, because peak memory cannot be reset."""
    if device != "cpu":
        return run()
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()
    process = context.Process(target=lambda: results.put(run()))
    process.start()
    process.join()
    if process.exitcode:
        raise RuntimeError("A contender failed.")
    return results.get()


def main():
    options = harness.arguments(
        __doc__, rounds=3, steps=0, compile=0, parts=["distilgpt2", "distilbert", "inference"]
    )
    on_gpu = options.device != "cpu"
    timing = (options.device, 32 if on_gpu else 2, options.steps or (64 if on_gpu else 4))
    tasks = {
        "distilgpt2": Task(True, 64 if on_gpu else 8, *timing),
        "distilbert": Task(False, 32, *timing),
    }
    tuned = {"logging_nan_inf_filter": False}
    grouped = {"train_sampling_strategy": "group_by_length", **tuned}
    transformers.Trainer, ts.Trainer  # noqa: B018 (imported once, before the forks)
    for name, task in tasks.items():
        runs = {
            "truestep": train_truestep,
            **contenders.on_torchs_products(train_truestep),
            "transformers, defaults": train_transformers,
            "transformers, grouped by length": partial(train_transformers, **grouped),
        }
        if task.causal:
            runs["transformers, padding-free"] = partial(
                train_transformers, flattened=True, **tuned
            )
        if options.compile:
            runs["truestep, compiled"] = partial(train_truestep, compile=True)
            runs["transformers, compiled"] = partial(
                train_transformers, torch_compile=True, **tuned
            )
        title = f"{name}, batch {task.batch_size}"
        if name in options.parts:
            runs = {
                k: partial(with_own_peak, partial(run, task), task.device)
                for k, run in runs.items()
            }
            results = harness.interleave(runs, options.rounds)
            for column, unit in enumerate(["real tokens a second", "peak MiB"]):
                values = {k: [each[column] for each in rounds] for k, rounds in results.items()}
                harness.table(f"Fine-tuning {title}", values, unit)
    for name, task in tasks.items() if "inference" in options.parts else ():
        predicts = not task.causal
        runs = {
            k: partial(infer, task, k == "truestep", predicts) for k in ("truestep", "transformers")
        }
        title = f"{'Predicting with' if predicts else 'Evaluating'} {name}, batch {task.batch_size}"
        harness.table(title, harness.interleave(runs, options.rounds), "real tokens a second")


if __name__ == "__main__":
    main()
