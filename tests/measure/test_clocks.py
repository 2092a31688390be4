import pytest
import torch

from analyzer import AnalysisError
from analyzer.measure import clocks, timing
from tests.measure.virtual import NOW, virtual_profile


@pytest.fixture
def gpu(monkeypatch):
    """A queue like CUDA's: an event is stamped when the work before it ends, and cannot be read until a wait."""

    class Gpu:
        made, waits, pending = 0, 0, set()

    class Event:
        def __init__(self, enable_timing=False):
            assert enable_timing
            Gpu.made += 1

        def record(self, stream):
            assert stream == "the stream"
            self.stamp = NOW[0]
            Gpu.pending.add(self)

        def elapsed_time(self, end):
            assert not {self, end} & Gpu.pending, "device not ready"
            return (end.stamp - self.stamp) / 1e6

    def synchronize(device):
        assert device == torch.device("cuda", 1)
        Gpu.waits += 1
        Gpu.pending.clear()

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: "the stream")
    monkeypatch.setattr(timing, "clock_for", lambda device: clocks.clock_for(torch.device("cuda", 1)))
    return Gpu


def test_events_give_each_module_its_time_with_no_wait_inside_a_pass(gpu):
    result = virtual_profile(warmup=1, repeats=2)
    assert [layer.ms for layer in result.layers(own=True)] == [0, 10, 3, 6, 1]
    assert result.timings.plain_ms == 20
    assert gpu.waits == 2 * 2 * (1 + 2)  # before and after each of two passes a round
    assert gpu.made == 2 * 6  # an entry and an exit for each call, made once for all passes


@pytest.mark.parametrize("name", ["cpu", " CPU ", "cpu:0", torch.device("cpu")])
def test_spellings_of_the_cpu(name):
    assert clocks.find_device(name) == torch.device("cpu")


def test_which_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    cpu, first, second = map(torch.device, ("cpu", "cuda:0", "cuda:1"))
    assert clocks.find_device("cuda") == second
    assert clocks.device_among({cpu, first}) == first
    assert clocks.device_among(set()) == cpu
    with pytest.raises(AnalysisError, match="the last GPU is 'cuda:1'"):
        clocks.find_device("cuda:2")
    with pytest.raises(AnalysisError, match="spread over cuda:0 and cuda:1"):
        clocks.device_among({first, second})
