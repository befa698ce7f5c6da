"""Against a real S3 server on loopback, whose answers a test can delay or spoil."""

import json
import logging
import os
import socket
import subprocess
import threading
import uuid
from pathlib import Path

import pytest
import torch

from tests import support
from tests.checkpoint.support import opened, resumed_step, save_steps, state_at
from truestep import CheckpointConfig, CheckpointError, load_weights
from truestep.checkpoint import lock
from truestep.checkpoint.export import export_weights
from truestep.checkpoint.inspection import inspect_run
from truestep.checkpoint.manager import CheckpointManager
from truestep.checkpoint.run_dir import RunDirectory
from truestep.checkpoint.storage import FsspecStorage, open_storage
from truestep.distributed.group import Group
from truestep.utils.credentials import public_url

s3fs = pytest.importorskip("s3fs")
pytest.importorskip("moto")


class Server:
    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.intercept = None
        """A function of the method and path that returns a status to fail with, or None."""
        self._app = create_backend_app("s3")
        self.http = make_server("127.0.0.1", 0, self, threaded=True)
        threading.Thread(target=self.http.serve_forever, args=(0.01,), daemon=True).start()

    def __call__(self, request, respond):
        path = f"{request['PATH_INFO']}?{request['QUERY_STRING']}"
        if status := self.intercept and self.intercept(request["REQUEST_METHOD"], path):
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond(status, [("Content-Length", "0")])
            return []
        return self._app(request, respond)


@pytest.fixture(scope="module")
def server():
    server = Server()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.http.server_port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        files_of_server().mkdir("bucket")
        yield server
    s3fs.S3FileSystem.clear_instance_cache()
    server.http.shutdown()


def files_of_server():
    return s3fs.S3FileSystem(use_listings_cache=False)


@pytest.fixture
def url(server):
    yield f"s3://bucket/{uuid.uuid4().hex}"
    server.intercept = None


def steps(url):
    return [row.step for row in inspect_run(url) if row.sound]


def test_a_run_saves_retains_resumes_and_exports(url):
    save_steps([1, 2, 3], url, keep_last=1, keep_weights=1)
    assert [(row.step, row.kind) for row in inspect_run(url)] == [(2, "weights"), (3, "full")]
    assert len(files_of_server().find(f"{url}/checkpoints")) == 2 + 3 + 1
    assert resumed_step(url) == 3
    export_weights(f"{url}/checkpoints/step_000002", f"{url}/model.safetensors")
    torch.testing.assert_close(load_weights(f"{url}/model.safetensors"), state_at(2)["model"])
    assert not list(Path().iterdir())


def test_damage_is_quarantined(url, caplog):
    save_steps([1, 2], url)
    (path,) = files_of_server().glob(f"{url}/checkpoints/step_000002/weights*")
    files_of_server().pipe_file(path, files_of_server().cat_file(path)[:-1] + b"x")
    assert resumed_step(url) == 1
    assert "does not match its hash" in caplog.text
    assert [(row.step, row.set_aside) for row in inspect_run(url)] == [(1, False), (2, True)]


@pytest.mark.parametrize("failing", ["weights-", "manifest.json"])
def test_a_failed_upload_is_an_error_and_commits_nothing(server, url, failing):
    save_steps([1], url)
    before = files_of_server().find(url)
    server.intercept = lambda method, path: method == "PUT" and failing in path and "403 Forbidden"
    with pytest.raises(CheckpointError, match=f"Step 2 was not saved. Cannot write .*{failing}"):
        save_steps([2], url, keep_last=1)
    assert files_of_server().find(url) == before


def test_a_large_upload_is_whole_or_absent(server, url, monkeypatch):
    monkeypatch.setattr(open_storage(url)._fs, "default_block_size", 5 << 20)
    storage, parts = open_storage(url), [bytes([n]) * (5 << 20) for n in range(2)]
    server.intercept = lambda method, path: "partNumber=2" in path and "403 Forbidden"
    with pytest.raises(CheckpointError, match="Cannot write"):
        storage.write("big", lambda: parts)
    assert storage.names() == [] and files_of_server().list_multipart_uploads("bucket") == []
    server.intercept = None
    storage.write("big", lambda: parts)
    storage.read_into("big", (5 << 20) - 1, memoryview(seam := bytearray(2)))
    assert seam == b"\x00\x01"


def test_a_passing_fault_is_retried(server, url):
    faults = ["500 Internal Server Error"]
    server.intercept = lambda method, path: "weights-" in path and faults and faults.pop()
    save_steps([1], url)
    assert not faults and steps(url) == [1]


def test_a_slow_upload_holds_up_the_commit_and_not_the_caller(server, url):
    started, go = threading.Event(), threading.Event()

    def slow(method, path):
        if method == "PUT" and "weights-" in path:
            started.set()
            go.wait(60)

    with opened(url, keep_last=1) as checkpoints:
        checkpoints.save(1, state_at(1))
        checkpoints.wait()
        server.intercept = slow
        checkpoints.save(2, state_at(2))
        assert started.wait(60) and steps(url) == [1]
        go.set()
    assert steps(url) == [2]


def test_a_failed_download_is_not_damage(server, url):
    save_steps([1, 2], url)
    server.intercept = lambda method, path: "step_000002/state-" in path and "403 Forbidden"
    with pytest.raises(CheckpointError, match="Cannot read"):
        resumed_step(url)
    server.intercept = None
    assert steps(url) == [1, 2]


def test_a_missing_bucket_is_found_at_the_start(server):
    with pytest.raises(CheckpointError, match="Cannot write s3://absent/run"):
        resumed_step("s3://absent/run")


def test_a_trainer_resumes_with_its_log(url):
    options = {"max_steps": 4, "log": {"every": 1}}
    support.make_trainer(run_dir="unbroken", **options).fit()
    support.make_trainer(run_dir=url, callbacks=[support.stop_at(2)], **options).fit()
    support.make_trainer(run_dir=url, **options).fit()
    support.assert_identical(load_weights(url), load_weights("unbroken"))
    lines = map(json.loads, open_storage(url).read("metrics.jsonl").splitlines())
    expected = [line["train/loss"] for line in support.read_lines("unbroken")]
    assert [line["train/loss"] for line in lines] == expected
    assert json.loads(open_storage(url).read("summary.json"))["step"] == 4


def test_the_log_reaches_the_store_before_the_commit(server, url):
    uploads = []
    server.intercept = lambda method, path: method == "PUT" and uploads.append(path)
    with RunDirectory(url, Group()) as folder:
        (folder.local / "metrics.jsonl").write_text("{}\n")
        (checkpoints := CheckpointManager(folder, CheckpointConfig(), Group())).save(1, state_at(1))
        checkpoints.close()
    assert [path.rpartition("/")[2] for path in uploads[-2:]] == [
        "metrics.jsonl?",
        "manifest.json?",
    ]


@pytest.fixture
def brisk(monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)


def leave_lease(url, **holder):
    lease = {"token": "theirs", "host": "elsewhere", "process": 1, "since": "noon"} | holder
    open_storage(url).write(lock.HOLDER, json.dumps(lease).encode())


def test_a_live_lease_refuses_a_second_job(url, brisk):
    with opened(url), pytest.raises(CheckpointError, match=f"in use by .*process {os.getpid()}"):
        resumed_step(url)
    assert resumed_step(url) is None


def test_a_dead_jobs_lease_runs_out(url, brisk, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.1)
    leave_lease(url)
    assert resumed_step(url) is None


def test_a_job_that_died_on_this_host_is_not_waited_for(url, caplog):
    (job := subprocess.Popen(["true"])).wait()
    leave_lease(url, host=socket.gethostname(), process=job.pid)
    assert resumed_step(url) is None and "Waiting" not in caplog.text


def test_a_job_that_lost_its_lease_changes_nothing(url, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 600)
    save_steps([1], url)
    with pytest.raises(CheckpointError, match="process 1 on elsewhere"), opened(url) as checkpoints:
        leave_lease(url)
        checkpoints.save(2, state_at(2))
    assert steps(url) == [1] and lock.read_json(open_storage(url), lock.HOLDER)["token"] == "theirs"


def test_credentials_stay_out_of_messages(monkeypatch):
    url = "memory://user:hun/ter22@host/run?signature=abcdef"
    assert public_url(url) == RunDirectory(url, Group()).url == "memory://host/run"
    assert public_url("s3://bucket/run@2") == "s3://bucket/run@2"

    def echo(self, path, *args, **options):
        raise PermissionError(f"no access to {path}")

    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.pipe_file", echo)
    with pytest.raises(CheckpointError, match="no access") as raised:
        FsspecStorage(url).write("file")
    assert "ter22" not in str(raised.value) and "abcdef" not in str(raised.value)
    assert raised.value.__suppress_context__
