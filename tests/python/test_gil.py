"""Which steps let other threads run."""

import sys
import threading

import numpy as np
import pytest
import stepwell
from samples import DOUBLE

SMALL, LARGE = ({"x": np.ones((size, size), "f")} for size in (2, 2000))


@pytest.fixture
def session():
    """One that this thread alone has been calling, in a Python that never takes the GIL away."""
    session = stepwell.InferenceSession(DOUBLE)
    for _ in range(2000):
        session.run(None, SMALL)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    yield session
    sys.setswitchinterval(interval)


def lets_a_thread_run(call, times):
    go, ran = threading.Event(), []
    thread = threading.Thread(target=lambda: ran.append(go.wait()))
    thread.start()
    go.set()
    for _ in range(times):
        call()
        if ran:
            break
    outcome = bool(ran)
    thread.join()
    return outcome


def test_a_brief_step_keeps_the_gil_and_a_long_one_does_not(session):
    assert not lets_a_thread_run(lambda: session.run(None, SMALL), 50_000)
    assert lets_a_thread_run(lambda: session.run(None, LARGE), 1000)


def test_a_brief_step_releases_it_after_another_thread_has_run_one(session):
    def two_callers():
        other = threading.Thread(target=stepwell.InferenceSession(DOUBLE).run, args=(None, SMALL))
        other.start()
        other.join()
        return lets_a_thread_run(lambda: session.run(None, SMALL), 900)

    assert any(two_callers() for _ in range(1000))
