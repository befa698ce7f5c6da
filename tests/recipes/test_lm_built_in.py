import gzip
import json
import math
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import truestep as ts
from tests.recipes.helpers import (
    check_survives,
    read_rows,
    run_cli,
    sentences,
    summary,
    tiny_tokenizer,
    write_config,
    write_rows,
)
from truestep.cli.jobs import load_config
from truestep.recipes.lm.corpus import Corpus, Windows
from truestep.recipes.lm.gpt import GPT, Shape
from truestep.recipes.lm.vocabulary import Characters, Subwords

TEXT = "\n".join(sentences(30)) + "\n"
SHAPE = {"layers": 2, "heads": 2, "width": 16, "context": 16}


@pytest.fixture
def config():
    Path("text.txt").write_text(TEXT)
    return write_config(
        recipe="lm",
        model={**SHAPE, "generation": {"max_new_tokens": 6}},
        data={"train": "text.txt"},
        optimizer={"name": "muon", "lr": 0.02, "rest": {"lr": 0.01}, "schedule": "linear"},
        trainer={"run_dir": "run", "batch_size": 15, "max_steps": 8},
    )


def trained(config, *overrides):
    job = load_config(config, overrides).job()
    job.trainer.fit()
    return job


def test_it_survives_a_kill_and_runs_on_two_ranks(config, ranks):
    check_survives(config, ranks, tolerance=1e-4)
    assert summary("whole")["valid/loss"] < math.log(len(set(TEXT))) - 0.2


def test_the_published_size_has_nanogpts_parameters():
    counts = {
        design: sum(p.numel() for p in GPT(Shape(design=design), 65).parameters())
        for design in ("gpt2", "modern")
    }
    assert counts == {"gpt2": 804_096, "modern": 804_224}


def test_flops_per_target_is_what_torch_counts():
    model = GPT(Shape(**SHAPE), 11)
    plain_attention = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with plain_attention, FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 16, dtype=torch.long)).sum().backward()
    assert counter.get_total_flops() == 16 * model.flops_per_target


@settings(max_examples=50, deadline=None, derandomize=True)
@given(size=st.integers(2, 60), length=st.integers(1, 20), epoch=st.integers(0, 9))
def test_windows_hold_each_target_once(size, length, epoch):
    windows = Windows(np.arange(size), length, training=False)
    windows.set_epoch(epoch)
    targets = windows.__getitems__(range(len(windows)))[:, 1:].flatten()
    assert targets[targets >= 0].tolist() == list(range(1, size))


def test_each_epoch_cuts_the_text_in_new_places(config):
    job = load_config(config, ["trainer.max_steps=null", "trainer.max_epochs=3"]).job()
    epochs = [set(), set(), set()]

    def note(model, inputs):
        if model.training:
            epochs[job.trainer.epoch].update(map(tuple, inputs[0].tolist()))

    job.trainer.model.register_forward_pre_hook(note)
    job.trainer.fit()
    assert min(map(len, epochs)) > 30
    assert len(set.union(*epochs)) == sum(map(len, epochs))


def test_validation_is_the_mean_over_the_last_tenth(config):
    model = trained(config).trainer.model
    alphabet = sorted(set(TEXT))
    tokens = torch.tensor([alphabet.index(each) for each in TEXT[int(0.9 * len(TEXT)) :]])
    logits = torch.cat([model(part[None])[0] for part in tokens[:-1].split(16)])
    expected = F.cross_entropy(logits, tokens[1:]).item()
    assert summary("run")["valid/loss"] == pytest.approx(expected, abs=1e-5)
    assert summary("run")["valid/perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)


@pytest.mark.parametrize("change", ["model.design=gpt2", "model.design=modern", "subwords"])
def test_the_export_behaves_the_same_in_transformers(config, change):
    transformers = pytest.importorskip("transformers")
    ours = trained(config, change if "=" in change else f"model.tokenizer={tiny_tokenizer()}")
    Path("text.txt").unlink()
    run_cli("export", "run", "out")
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    tokens = tokenizer("the cat\nsees a", return_tensors="pt").input_ids
    torch.testing.assert_close(model(tokens).logits, ours.trainer.model(tokens))

    prompts = ["a", "the big", "dog"]
    Path("prompts.txt").write_text("\n".join(prompts))
    for prompt, row in zip(
        prompts, read_rows(run_cli("predict", "run", "prompts.txt")), strict=True
    ):
        written = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=6)
        assert prompt + row["completion"] == tokenizer.decode(written[0], skip_special_tokens=True)


def test_generation_slides_past_the_context(config):
    prompt = TEXT[:13]
    job = trained(config, f"model.prompt={json.dumps(prompt)}", "model.generation.max_new_tokens=9")
    alphabet, text = sorted(set(TEXT)), prompt
    for _ in range(9):
        tokens = torch.tensor([[alphabet.index(each) for each in text[-16:]]])
        text += alphabet[job.trainer.model(tokens)[0, -1].argmax()]
    assert job.sample() == text


def test_text_gives_the_same_tokens_however_it_was_saved():
    vocabulary = Characters("".join(sorted(set(TEXT))))
    Path("windows.txt").write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    Path("packed.txt.gz").write_bytes(gzip.compress(TEXT.encode()))
    write_rows("rows.jsonl", [{"Text": line} for line in TEXT.splitlines()])
    for path in ("windows.txt", "packed.txt.gz", "rows.jsonl"):
        assert vocabulary.decode(Corpus([path], "text", None).tokens(vocabulary)) == TEXT


def test_a_long_text_is_tokenized_as_if_whole():
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_tokenizer())
    text = TEXT.replace("a\n", "a\n\n  ") * 200
    Path("long.txt").write_text(text)
    tokens = Corpus(["long.txt"], "text", None).tokens(Subwords(tokenizer))
    assert tokens.tolist() == [*tokenizer(text).input_ids, tokenizer.eos_token_id]


class Counting(Characters):
    fatal = False

    def encode(self, texts):
        with Path("encodings").open("a") as log:
            log.write("x")
        if self.fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().encode(texts)


def cached_text(fatal=False):
    vocabulary = Counting("".join(sorted(set(TEXT))))
    vocabulary.fatal = fatal
    tokens = Corpus(["text.txt"], "text", "cache").tokens(vocabulary)
    assert isinstance(tokens, np.memmap)
    return vocabulary.decode(tokens)


def test_the_cache_is_written_once_outlives_a_kill_and_follows_the_file(ranks):
    Path("text.txt").write_text(TEXT)
    doomed = multiprocessing.get_context("fork").Process(target=cached_text, args=(True,))
    doomed.start()
    doomed.join()
    assert doomed.exitcode == -signal.SIGKILL
    assert ranks(2, cached_text) == [TEXT, TEXT]
    assert Path("encodings").read_text() == "xx"
    Path("text.txt").write_text(TEXT[::-1])
    assert cached_text() == TEXT[::-1]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layer=2", "Did you mean 'layers'"),
        ("model.heads=3", "multiple of twice heads=3"),
        ("model.lora.rank=2", "lora needs a Hugging Face model"),
        ("model.name=gpt2", "context is for the built-in model"),
        ("model.context=4096", "needs at least 4,097"),
        ("model.prompt=Z", "has no 'Z'"),
        ("data.train=nowhere.txt", "nowhere.txt does not exist"),
        ("data.train=short.txt", "too small"),
        ("data.train=pairs.jsonl", "need a Hugging Face model"),
        ("data.train=other.jsonl", "Name yours in data.columns"),
    ],
)
def test_what_cannot_work_is_refused(config, override, message):
    Path("short.txt").write_text("a")
    write_rows("pairs.jsonl", [{"prompt": "a", "completion": "b"}])
    write_rows("other.jsonl", [{"body": "a"}])
    with pytest.raises(ts.UsageError, match=message):
        load_config(config, [override]).job()


def test_the_demo_learns_and_prints_a_sample(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    small = ["model.layers=1", "model.width=16", "model.generation.max_new_tokens=20"]
    printed = run_cli("demo", *small, "trainer.max_steps=20", "trainer.run_dir=run")
    assert len(printed.partition("statement is used to")[2]) == 21
    assert summary("run")["valid/loss"] < 4


@pytest.mark.parametrize("path", sorted(Path(__file__).parents[2].glob("examples/*.yaml")))
def test_an_example_is_a_valid_config(path):
    assert load_config(str(path), ["data.train=mine"]).spec.data.train == [str(Path.cwd() / "mine")]
