"""What the tests of every recipe share. Paths are relative to the test's own folder."""

import contextlib
import io
import json
import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import pytest
import torch
import yaml
from torch.optim.optimizer import register_optimizer_step_post_hook

import truestep as ts
from truestep.cli import main

WORDS = "the a cat dog bird sees hears likes big small red old runs sleeps near under".split()  # noqa: SIM905


def run_cli(*arguments, code=0):
    """Run the command in this process, check its exit code, and return its standard output."""
    with contextlib.redirect_stdout(io.StringIO()) as out, pytest.raises(SystemExit) as ended:
        main([str(each) for each in arguments])
    assert ended.value.code == code
    return out.getvalue()


def write_config(path="config.yaml", **sections):
    Path(path).write_text(yaml.safe_dump(sections))
    return str(path)


def write_rows(path, rows):
    Path(path).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def read_rows(text):
    return [json.loads(line) for line in text.splitlines()]


def summary(run):
    return json.loads(Path(run, "summary.json").read_text())["metrics"]


def sentences(count, seed=0, longest=9):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(2, longest))) for _ in range(count)]


def tiny_tokenizer(folder="tokenizer", *, ends_texts=False):
    """Saves a byte-level BPE of about 300 tokens, and returns its folder."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import ByteLevelBPETokenizer, Tokenizer, processors

    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(
        sentences(50), vocab_size=300, special_tokens=["<pad>", "</s>"], show_progress=False
    )
    core = Tokenizer.from_str(learner.to_str())
    if ends_texts:
        core.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>"
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def check_survives(config, ranks, *overrides, tolerance=1e-5):
    """Train into `whole`. A killed and resumed run must equal it, and 2 ranks within rounding.

    The config should have no dropout, and at least six steps.
    """

    def command(run_dir):
        settings = [f"trainer.run_dir={run_dir}", "trainer.checkpoint.every=2", *overrides]
        return ["train", config, *settings]

    ranks(1, run_cli, *command("whole"))
    assert ranks(1, _killed_in_a_child, command("killed")) == [-signal.SIGKILL]
    assert not Path("killed/summary.json").exists()
    ranks(1, run_cli, *command("killed"))
    assert '"resume"' in Path("killed/events.jsonl").read_text()
    ranks(2, run_cli, *command("two"))

    whole = ts.load_weights("whole")
    torch.testing.assert_close(ts.load_weights("killed"), whole, rtol=0, atol=0)
    torch.testing.assert_close(ts.load_weights("two"), whole, rtol=0, atol=tolerance)
    scores = {k: v for k, v in summary("whole").items() if not k.startswith(("perf/", "train/"))}
    assert scores
    assert {key: summary("killed")[key] for key in scores} == scores
    assert {key: summary("two")[key] for key in scores} == pytest.approx(scores, 1e-3, 1e-4)


def _killed_in_a_child(command):
    child = multiprocessing.get_context("fork").Process(target=_train_and_die, args=(command,))
    child.start()
    child.join()
    return child.exitcode


def _train_and_die(command):
    updates = {}

    def die_in_the_fifth_step(optimizer, *_):
        updates[optimizer] = updates.get(optimizer, 0) + 1
        if updates[optimizer] == 5:
            while not list(Path("killed").glob("checkpoints/step_*/manifest.json")):
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(die_in_the_fifth_step)
    run_cli(*command)
