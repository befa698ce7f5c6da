"""Someone else's run is data: it reads no variable, runs no code and reaches no host."""

import http.server
import os
import shutil
import threading
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.cli.helpers import RECIPE, TRAIN, truestep
from tests.recipes.helpers import run_cli, sentences, write_config
from truestep import UsageError
from truestep.cli.config_file import resolve
from truestep.cli.trust import check_trust

COMMANDS = [
    ("evaluate", "theirs"),
    ("predict", "theirs"),
    ("export", "theirs", "out"),
    ("train", "theirs/config.yaml"),
]
LEAVES_A_MARK = "import os; open(os.environ['MARK'], 'w').close()\n"


@pytest.fixture
def mark(monkeypatch):
    monkeypatch.setenv("MARK", str(Path("mark").absolute()))
    return Path("mark").absolute()


@pytest.fixture
def theirs():
    """Trains a built-in recipe. Returns a function that edits a section of the saved config."""
    Path("text.txt").write_text("\n".join(sentences(40)))
    config = write_config(
        recipe="lm",
        model={
            "layers": 1,
            "heads": 1,
            "width": 8,
            "context": 8,
            "generation": {"max_new_tokens": 1},
        },
        data={"train": "text.txt", "valid": "text.txt"},
        trainer={"run_dir": "theirs", "max_steps": 1},
    )
    run_cli("train", config)
    original = Path("theirs/config.yaml").read_text()

    def edit(key, value):
        values = section = yaml.safe_load(original)
        *sections, name = key.split(".")
        for each in sections:
            section = section.setdefault(each, {})
        section[name] = value
        write_config("theirs/config.yaml", **values)

    return edit


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.paths.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.paths = []
        threading.Thread(target=listener.serve_forever, args=(0.01,)).start()
        yield listener
        listener.shutdown()


def test_a_saved_run_sends_no_variable_until_it_is_trusted(theirs, server, monkeypatch, capfd):
    monkeypatch.setenv("SOMETHING", "made-up-value")
    theirs("data.valid", f"http://127.0.0.1:{server.server_port}/${{oc.env:SOMETHING}}.txt")
    for command in COMMANDS:
        run_cli(*command, code=2)
    assert server.paths == []
    assert "made-up-value" not in capfd.readouterr().err

    run_cli("evaluate", "theirs", "data.valid=text.txt")
    run_cli("evaluate", "theirs", "--trust", code=2)
    assert set(server.paths) == {"/made-up-value.txt"}


def test_each_risky_setting_is_named(theirs, server, capfd):
    url = f"http://127.0.0.1:{server.server_port}/a"
    for key, value in {
        "recipe": "json:dumps",
        "data.train": ["text.txt", url],
        "data.valid": "dataset:theirs:train",
        "model.attention": "someone/kernel",
        "model.config._attn_implementation": "someone/kernel",
        "vars.a": "${oc.decode:'1'}",
        "trainer.init_from": url,
        "trainer.log.trackers": ["wandb"],
        "trainer.parallel.deepspeed": "theirs/deepspeed.json",
        "trainer.debug.debugger_rank": 7,
    }.items():
        theirs(key, value)
        capfd.readouterr()
        run_cli("train", "theirs/config.yaml", code=2)
        assert f"needs your permission:\n  {key}" in capfd.readouterr().err
    assert server.paths == []


def test_a_run_is_recognized_without_its_logs(theirs, capfd):
    theirs("vars.a", "${oc.env:HOME}")
    for name in ("events.jsonl", "metrics.jsonl"):
        Path("theirs", name).unlink()
    shutil.rmtree("theirs/.truestep")
    run_cli("train", "theirs/config.yaml", code=2)
    assert "--trust" in capfd.readouterr().err


def test_a_saved_run_imports_no_recipe_until_it_is_trusted(theirs, mark):
    for folder in ("theirs", "."):
        Path(folder, "my_recipe.py").write_text(LEAVES_A_MARK + RECIPE)
    for name in ("my_recipe:build", "theirs/my_recipe:build", "theirs.my_recipe:build"):
        theirs("recipe", name)
        for command in COMMANDS:
            run_cli(*command, code=2)
    # A name that the user gives is not looked up in the run's folder either.
    run_cli("evaluate", "theirs", "recipe=my_recipe:build", code=2)
    assert not mark.exists()

    run_cli("evaluate", "theirs", "--trust", "recipe=my_recipe:nothing", code=2)
    assert mark.exists()


def test_no_module_is_imported_from_the_working_directory(theirs, mark):
    for name in ("yaml", "typer", "torch", "json"):
        Path(f"theirs/{name}.py").write_text(LEAVES_A_MARK)
    done = truestep("evaluate", ".", "--nproc", "2", cwd="theirs")
    assert not mark.exists()
    assert "valid/loss" in done.stdout, done.stderr


def test_ones_own_run_needs_no_flag_unless_it_was_edited(monkeypatch):
    run_cli(*TRAIN, "data.source=memory://somewhere")
    run_cli("evaluate", "run")

    with monkeypatch.context() as another_user:
        another_user.setenv("XDG_CACHE_HOME", str(Path("their_cache").absolute()))
        run_cli("evaluate", "run", code=2)
        run_cli("evaluate", "run", "--trust")
        run_cli("evaluate", "run", "recipe=project/my_recipe:build", "data.source=null")

    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("test_size: 5", "test_size: 6"))
    run_cli("evaluate", "run", code=2)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(["\\", "$", "{", "}", "'", "${oc.env:PATH}"]), max_size=6))
@example(["\\", "\\", "${oc.env:PATH}"])
def test_no_escaping_hides_a_variable_from_the_check(parts):
    values = {"a": "".join(parts)}
    try:
        check_trust(values, [], "config.yaml")
    except UsageError:
        assert "${" in values["a"]
    else:
        assert os.environ["PATH"] not in resolve(values)["a"]
