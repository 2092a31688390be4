"""Ctrl-C, at any moment, ends an analysis with KeyboardInterrupt and leaves the process as it was."""

import contextlib
import gc
import random
import signal
import sys

import pytest
import torch
from torch import nn, rand

from analyzer import analyze
from analyzer.trace.torch_internals.gpu_state import open_autocast_blocks
from tests.nets import Net, dense
from tests.trace.test_detours import MACS, RUNS, X

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def ctrl_c_interrupts():
    """A shell starts a background job with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def process():
    return (
        gc.isenabled(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        (torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()),
        torch._C._get_tracing_state(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._len_torch_function_stack(),
        torch._C._is_torch_function_enabled(),
        str(torch._C._dispatch_tls_local_exclude_set()),
        torch.get_rng_state().tolist(),
        signal.getsignal(signal.SIGINT),
    )


@contextlib.contextmanager
def ctrl_c_at(moment):
    """Send the signal at one of the calls and returns that Python makes. Gives a list of one item for each so far."""
    passed = []

    def count(frame, event, arg):
        if event in ("call", "c_return"):  # where Python itself looks for signals
            passed.append(event)
            if len(passed) == moment:
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(count)
    try:
        yield passed
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("how", RUNS)
def test_at_random_moments(how):
    gc.collect()  # the finalizers of other tests' garbage may swallow an interrupt too
    model = nn.Sequential(nn.LayerNorm(6), nn.Dropout(), dense(6, 5), nn.Softmax(-1))
    RUNS[how](model, X)
    with ctrl_c_at(None) as passed:
        RUNS[how](model, X)
    before, expected = process(), analyze(model, X)
    for moment in random.Random(0).sample(range(9, len(passed) * 9 // 10), 6 if how == "fx" else 60):
        with pytest.raises(KeyboardInterrupt), ctrl_c_at(moment):
            RUNS[how](model, X)
        assert process() == before
    assert (RUNS[how](model, X), analyze(model, X)) == (MACS, expected)


def test_counting_the_open_autocast_blocks_leaves_none_open():
    def interrupt(frame, event, function):
        if event == "c_return" and function is torch.autocast_increment_nesting:
            raise KeyboardInterrupt

    before = process()
    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(interrupt)
        open_autocast_blocks()
    sys.setprofile(None)
    assert process() == before


class Finalized:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


def swallowed():
    with contextlib.suppress(BaseException):
        signal.raise_signal(signal.SIGINT)


def converted():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise TypeError("as torch's argument parser does") from None


@pytest.mark.parametrize("how", RUNS)
@pytest.mark.parametrize("lose", [Finalized, swallowed, converted])
def test_an_interrupt_that_the_model_loses(how, lose):
    model = Net(lambda m, x: (bool(lose()), m.layer(x))[1], layer=dense(6, 5))
    with pytest.raises(KeyboardInterrupt):
        RUNS[how](model, X)


def test_a_handler_of_the_users_own_is_obeyed():
    received = []
    before = signal.signal(signal.SIGINT, lambda *_: received.append(True))
    try:
        model = Net(lambda m, x: (signal.raise_signal(signal.SIGINT), m.layer(x))[1], layer=dense(6, 5))
        assert analyze(model, rand(4, 6)).macs == MACS
    finally:
        signal.signal(signal.SIGINT, before)
    assert received == [True]
