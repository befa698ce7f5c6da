import signal

import pytest


@pytest.fixture
def default_sighup():
    """SIGHUP has its default action, even if the tests run under nohup."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)
