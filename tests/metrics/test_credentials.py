import json
from pathlib import Path

import pytest

import truestep as ts
from tests.support import make_trainer, stop_at
from truestep.metrics.redaction import redact, setting_changed, was_hidden
from truestep.metrics.report import write_report
from truestep.utils.credentials import scrub

# Each text, with {} for the secret.
LEAKS = [
    "host=db user=me password={} dbname=x",
    "Server=db;Uid=me;Pwd={};Database=x",
    "AccountName=a;AccountKey={};EndpointSuffix=b",
    "jdbc:mysql://db/x?user=me&password={}&ssl=true",
    "https://h.example/f?pwd={}&v=1",
    "load --password={} --rows=3",
    "load --api-key {} --rows 3",
    "load --password '{}'",
    "docker run --env=HF_TOKEN_X={} image",
    "MY_TOKEN_PROD={} python train.py",
    "curl -u me:{} h.example",
    "curl -H 'Authorization: Basic {}' h.example",
    "curl -H 'Authorization: {}' h.example",
    "curl -H 'X-Api-Key: {}' h.example",
    '{{"user": "me", "password": "{}"}}',
    "Client(user='me', token='{}')",
    "db:\n  password: {}\n  port: 1",
    "https://hooks.slack.com/services/{}",
    "-----BEGIN RSA PRIVATE KEY-----{}-----END RSA PRIVATE KEY-----",
]
HARMLESS = [
    "sorted(words, key=len)",
    "max_new_tokens=5 eos_token=</s> token_mixer=pool TOKEN_DROPOUT=0.1",
    "--use-auth-token --rows 3",
    "use_auth_token=True",
    "Write it as KEY=VALUE.",
    "if token == end:",
    "data.password: should be a valid string",
    "password=${oc.env:DB_PASSWORD};https://me:${oc.env:DB_PASSWORD}@h.example",
]


@pytest.mark.parametrize("text", LEAKS)
def test_only_the_secret_in_a_text_is_hidden(text):
    hidden = text.format("***")
    assert scrub(text.format("hunter2")) == scrub(hidden) == hidden
    assert was_hidden("source", hidden)


@pytest.mark.parametrize("text", HARMLESS)
def test_text_with_no_secret_is_kept(text):
    assert scrub(text) == text


def test_stars_that_the_user_wrote_are_not_taken_for_a_hidden_secret():
    assert not was_hidden("prompt", "title=*** a ***")


def test_an_argument_after_a_secret_option_is_hidden():
    arguments = ["--token", "hunter2", "--use-auth-token", "--rows", "3"]
    assert redact(arguments) == ["--token", "***", "--use-auth-token", "--rows", "3"]


def test_a_setting_that_an_older_release_hid_differently_has_not_changed():
    now = redact("host=a password=new")
    assert not setting_changed("data.source", "host=a password=old", now)
    assert not setting_changed("data.HF_TOKEN_X", "old", "***")
    assert not setting_changed("a", ["db;password=***"], redact(["db;password=x;port=1"]))
    assert setting_changed("a", "db;password=***;port=2", redact("db;password=x;port=1"))
    assert setting_changed("data.source", "host=b password=old", now)


def test_no_file_message_or_tracker_gets_a_secret_and_a_new_secret_is_no_change(caplog):
    given = []

    class Recorder(ts.Tracker):
        def start(self, run):
            given.append(run.config)

    def fit(secret, host, *callbacks):
        settings = {f"text_{n}": text.format(secret) for n, text in enumerate(LEAKS)}
        settings |= {"HF_TOKEN_X": secret, "source": f"host={host} password={secret}"}
        trainer = make_trainer(max_steps=4, log={"trackers": [Recorder()]}, callbacks=callbacks)
        trainer.hyperparameters = settings
        trainer.fit()

    fit("hunter2", "a", stop_at(2))
    fit("hunter3", "b")
    write_report("run", "run/report.html")

    files = [path.read_bytes() for path in Path("run").rglob("*") if path.is_file()]
    assert not any(b"hunter" in content for content in files)
    assert "hunter" not in caplog.text + json.dumps(given)
    events = map(json.loads, Path("run/events.jsonl").read_text().splitlines())
    assert [event["setting"] for event in events if event["kind"] == "change"] == ["source"]
