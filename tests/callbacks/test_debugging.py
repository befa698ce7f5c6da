import json
import socket
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

import truestep as ts
from tests.support import Crash, assert_identical, crash_at, make_trainer, tagged
from truestep.testing import RankPool

PHASES = ["data", "forward+backward", "update", "validation"]


def phases(trace):
    events = json.loads(Path("run/profile", trace).read_text())["traceEvents"]
    counts = Counter(event["name"] for event in events if event.get("cat") == "user_annotation")
    return [counts[phase] for phase in PHASES]


def profiled_and_plain():
    debug = {"profile_skip": 2, "profile_steps": 3}
    make_trainer(max_steps=7, valid_data=tagged(5), debug=debug).fit()
    make_trainer(max_steps=7, run_dir="plain").fit()


def test_each_rank_traces_the_named_phases_of_the_window(ranks):
    ranks(2, profiled_and_plain)
    for rank in range(2):
        assert phases(f"step_000003_rank_{rank}.json") == [4, 3, 3, 1]
    assert_identical(ts.load_weights("run"), ts.load_weights("plain"))


def test_a_window_cut_short_is_still_written():
    debug = {"profile_skip": 0, "profile_steps": 9}
    with pytest.raises(Crash):
        make_trainer(max_steps=9, debug=debug, callbacks=[crash_at(2)]).fit()
    assert phases("step_000001_rank_0.json") == [3, 2, 2, 0]  # data follows the last save too
    assert not torch.autograd._profiler_enabled()


def test_a_window_that_never_opens_is_pointed_out(caplog):
    make_trainer(max_steps=2, debug={"profile_steps": 3}).fit()
    assert "Nothing was profiled" in caplog.text


def test_anomaly_detection_names_the_operation_and_is_switched_off_again():
    def loss(model, batch):
        return (model(batch[0]) * 0).sqrt().mean()

    with pytest.warns(match="sqrt"), pytest.raises(RuntimeError, match=r"Backward.*nan"):
        make_trainer(max_steps=1, loss=loss, debug={"anomaly": True}).fit()
    assert not torch.is_anomaly_enabled()


def attach(port, finished, steps_before):
    """What an editor says to a waiting program, in the Debug Adapter Protocol."""
    while not finished.is_set():
        try:
            connection = socket.create_connection(("127.0.0.1", port))
            break
        except ConnectionRefusedError:
            time.sleep(0.05)
    else:
        return
    with connection:
        heard = b""
        script = [("initialize", b'"initialize"'), ("attach", b'"initialized"')]
        for number, (command, answer) in enumerate([*script, ("configurationDone", b"")], 1):
            steps_before.append(Path("run/metrics.jsonl").read_text())
            arguments = {"adapterID": "test", "justMyCode": True}
            request = {"seq": number, "type": "request", "command": command, "arguments": arguments}
            body = json.dumps(request).encode()
            connection.sendall(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
            while answer not in heard and (more := connection.recv(65536)):
                heard += more
        finished.wait()


def fit_with_debugger(port):
    import debugpy

    debug = {"debugger_rank": 1, "debugger_port": port}
    return make_trainer(max_steps=1, debug=debug).fit().step, debugpy.is_client_connected()


def test_one_rank_waits_for_a_debugger():
    pytest.importorskip("debugpy")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    finished, logs = threading.Event(), []
    threading.Thread(target=attach, args=(port, finished, logs), daemon=True).start()
    try:
        with RankPool() as ranks:  # of its own, since a debugger cannot be taken out of a process
            assert ranks(2, fit_with_debugger, port) == [(1, False), (1, True)]
    finally:
        finished.set()
    assert logs == ["", "", ""]


def test_a_debugger_on_a_rank_that_does_not_exist_is_refused():
    pytest.importorskip("debugpy")
    with pytest.raises(ts.UsageError, match="the last rank is 0"):
        make_trainer(max_steps=1, debug={"debugger_rank": 1}).fit()
