import faulthandler
import multiprocessing
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from truestep.distributed import signals
from truestep.distributed.signals import STOP_SIGNALS, StopSignals


@pytest.mark.usefixtures("default_sighup")
@pytest.mark.parametrize("number", STOP_SIGNALS)
def test_a_signal_sets_the_flag_and_handlers_are_restored(number):
    before = signal.getsignal(number)
    with StopSignals() as stop:
        assert stop.received == 0
        signal.raise_signal(number)
        assert stop.received == number
    assert signal.getsignal(number) is before


@pytest.mark.usefixtures("default_sighup")
@pytest.mark.parametrize("handler", [signal.SIG_IGN, lambda *_: None], ids=["nohup", "own handler"])
def test_sighup_is_left_to_a_program_that_has_taken_it(handler):
    signal.signal(signal.SIGHUP, handler)
    with StopSignals() as stop:
        signal.raise_signal(signal.SIGHUP)
    assert stop.received == 0


def test_handlers_that_c_code_has_set_are_kept(capfd):
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        faulthandler.register(number, file=2, all_threads=False)
    with StopSignals() as stop:
        signal.raise_signal(signal.SIGUSR2)
    signal.raise_signal(signal.SIGUSR1)
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        faulthandler.unregister(number)
    assert stop.received == 0
    assert capfd.readouterr().err.count("most recent call first") == 2


def test_a_second_ctrl_c_interrupts_but_an_echo_of_the_first_does_not(monkeypatch):
    with StopSignals():
        monkeypatch.setattr(signals, "ECHO_SECONDS", 60)
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        monkeypatch.setattr(signals, "ECHO_SECONDS", 0)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_release_passes_on_a_signal_that_nobody_acted_on(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with StopSignals() as stop:
        signal.raise_signal(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            stop.release()


def test_another_thread_handles_nothing():
    def handler_inside():
        with StopSignals():
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor() as pool:
        assert pool.submit(handler_inside).result() is signal.getsignal(signal.SIGTERM)


def test_a_forked_child_can_still_be_terminated():
    context = multiprocessing.get_context("fork")
    started = context.Event()
    with StopSignals() as stop:
        child = context.Process(target=lambda: (started.set(), time.sleep(60)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
    assert (child.exitcode, stop.received) == (-signal.SIGTERM, 0)
