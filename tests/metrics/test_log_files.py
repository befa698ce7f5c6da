import io
import json
import math
import os
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import truestep as ts
from tests.metrics.logs import open_log, write_steps
from tests.support import read_lines
from truestep.metrics.log_files import write_summary
from truestep.metrics.redaction import redact
from truestep.utils.credentials import scrub

SECRET = """
token hf_token hub_token use_auth_token apiKey WANDB_API_KEY password db_passwd key secret
aws_secret_access_key client_secret Authorization credentials account_key sas_token
connection_string slack_webhook
"""

HARMLESS = """
tokenizer batch_tokens eos_token pad_token eos_token_id max_new_tokens token_dropout
flops_per_token text_key key_dim monkey author keep_last bypass
"""


def strict_json(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(Path(path).read_text(), parse_constant=refuse)


def test_values_that_are_not_finite_are_strict_json_and_read_back():
    values = {"a": math.nan, "b": math.inf, "c": np.float32("-inf"), "d": torch.tensor(0.5)}
    log = open_log()
    log.write(1, {**values, "table": ts.Table(["x"], [[math.nan]])})
    log.close("finished")
    write_summary(Path("run"), 1, {"a": math.nan, "b": 2.0})

    line = strict_json("run/metrics.jsonl")
    np.testing.assert_equal([float(line[key]) for key in values], [*map(float, values.values())])
    assert strict_json("run/summary.json") == {"step": 1, "metrics": {"a": "NaN", "b": 2.0}}


def test_a_resume_rewinds_the_lines_but_not_the_events():
    log = open_log()
    write_steps(log, [1, 2])
    state = log.position()
    write_steps(log, [3, 4, 5])
    log.event("skip", 4, reason="NaN")
    log.close("failed")
    for name in ("metrics.jsonl", "events.jsonl"):
        with Path("run", name).open("a") as file:
            file.write('{"step": 6, "tra')

    log = open_log(state=state, step=2)
    write_steps(log, [3])
    log.close("finished")

    assert [line["step"] for line in read_lines()] == [1, 2, 3]
    skip, rewind = read_lines(name="events.jsonl")
    assert (skip["kind"], rewind["step"], rewind["reached"]) == ("skip", 2, 5)


def test_a_log_that_is_shorter_than_the_checkpoint_remembers_keeps_its_whole_lines():
    log = open_log()
    write_steps(log, [1, 2])
    state = log.position()
    log.close("failed")
    os.truncate("run/metrics.jsonl", state["length"] - 5)

    log = open_log(state=state, step=2)
    write_steps(log, [3])
    assert log.position()["length"] == Path("run/metrics.jsonl").stat().st_size
    log.close("finished")
    assert [line["step"] for line in read_lines()] == [1, 3]


def test_an_equal_summary_is_left_untouched():
    write_summary(Path(), 3, {"b": 1.0, "a": 2.0})
    before = Path("summary.json").stat()
    write_summary(Path(), 3, {"a": 2.0, "b": 1.0})
    assert Path("summary.json").stat().st_ino == before.st_ino


def test_strings_that_look_like_values_are_quoted():
    open_log(config={"labels": ["None", "1e3", None, 1e-5, 7]}).close("finished")
    assert Path("run/config.yaml").read_text().split()[2::2] == [
        "'None'",
        "'1e3'",
        "null",
        "1.0e-05",
        "7",
    ]


def test_an_unwritable_log_is_one_clear_error():
    log = open_log()
    Path("run/events.jsonl").mkdir()
    with pytest.raises(ts.CheckpointError, match="Cannot write the log"):
        log.event("save", 1)
    log.close("failed")


@pytest.mark.parametrize("key", SECRET.split())
def test_secret_settings_are_hidden(key):
    assert redact({"a": [{key: "hunter2"}]}) == {"a": [{key: "***"}]}


@pytest.mark.parametrize("key", HARMLESS.split())
def test_settings_that_only_sound_secret_are_kept(key):
    assert redact({key: "value"}) == {key: "value"}


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://id:se/cret@bucket/run", "s3://***@bucket/run"),
        ("see https://me:p@ss@host.example/a@b", "see https://***@host.example/a@b"),
        ("https://ticket@host.example/repo", "https://***@host.example/repo"),
        ("https://h.example/f?v=1&X-Amz-Signature=abc&x=2", "?v=1&X-Amz-Signature=***&x=2"),
        ("https://h.example/f?sv=1&sig=abc%2B", "?sv=1&sig=***"),
        ("hf_" + "a" * 34, "***"),
        ("hf://datasets/org/name@main/a.txt", "hf://datasets/org/name@main/a.txt"),
        ("http://host.example:8000/model@v2", "http://host.example:8000/model@v2"),
    ],
)
def test_credentials_leave_urls(text, shown):
    assert scrub(text).endswith(shown)


def test_no_file_of_a_run_holds_a_credential():
    @dataclass
    class Hub:
        name: str
        token: str

    class Client:
        def __repr__(self):
            return "Client(hunter2)"

    url = "s3://me:hunter2@bucket/run"
    config = {"hub": Hub("a", "hunter2"), "client": Client(), "trainer": ts.Config(run_dir=url)}
    config |= {"dtype": torch.float16, "lr": np.float32(0.5), "token": "${oc.env:HF_TOKEN}"}
    log = open_log(config=config)
    log.event("change", 1, old=url)
    log.write(1, {"note": ts.Text(url), "table": ts.Table(["url"], [[url]])})
    log.close("finished")

    assert not any("hunter2" in path.read_text() for path in Path("run").iterdir())
    dumped = yaml.safe_load(Path("run/config.yaml").read_text())
    assert dumped["hub"] == {"name": "a", "token": "***"}
    assert [dumped[key] for key in ("dtype", "lr", "token")] == [
        "torch.float16",
        0.5,
        config["token"],
    ]
    assert ts.Config(**dumped["trainer"]) == ts.Config(run_dir="s3://***@bucket/run")


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_pillow_reads_back_a_picture_in_any_layout(channels):
    pillow = pytest.importorskip("PIL.Image")
    pixels = np.frombuffer(random.Random(0).randbytes(35 * channels), np.uint8).reshape(5, 7, -1)
    floats = torch.tensor(pixels / 255, requires_grad=True).permute(2, 0, 1)
    for given in (pixels, floats, ts.Image(pixels).png):
        image = ts.Image(given)
        assert image.size == (7, 5)
        np.testing.assert_equal(np.atleast_3d(pillow.open(io.BytesIO(image.png))), pixels)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ts.Image(torch.zeros(8, 3, 5, 5)), r"one picture.*\(8, 3, 5, 5\)"),
        (lambda: ts.Image("cat.png"), "one picture"),
        (lambda: ts.Image(b"GIF89a"), "not a PNG"),
        (lambda: ts.Table(["a", "b"], [[1, 2], [3]]), "Row 1"),
        (lambda: ts.Text(3), "takes a string"),
    ],
)
def test_bad_media_are_refused(make, message):
    with pytest.raises(ts.UsageError, match=message):
        make()
