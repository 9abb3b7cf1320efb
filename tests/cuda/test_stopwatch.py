"""The stopwatch on a card that works through a queue, while the host goes on adding to it."""

from types import SimpleNamespace

import pytest

from ftops import cuda_timing

SWEEP_MS, LAUNCH_MS, KERNEL_MS = 0.09, 0.02, 0.005


class Timeline:
    """`card_ms` is when the card will have done all that is queued."""

    def __init__(self):
        self.host_ms = self.card_ms = 0.0

    def launch(self, milliseconds):
        self.host_ms += LAUNCH_MS
        self.card_ms = max(self.card_ms, self.host_ms) + milliseconds


class Event:
    def __init__(self, timeline):
        self._timeline = timeline

    def record(self):
        self._timeline.launch(0)
        self._at = self._timeline.card_ms

    def query(self):
        return self._at <= self._timeline.host_ms

    def synchronize(self):
        self._timeline.host_ms = max(self._timeline.host_ms, self._at)

    def elapsed_time(self, end):
        return end._at - self._at


@pytest.mark.parametrize("launches", [1, 8, 30])
def test_the_time_that_python_takes_to_queue_a_run_does_not_count(monkeypatch, launches):
    timeline = Timeline()
    torch = SimpleNamespace(
        cuda=SimpleNamespace(Event=lambda enable_timing: Event(timeline)),
        zeros=lambda size, device: SimpleNamespace(sum=lambda: timeline.launch(SWEEP_MS)),
    )
    monkeypatch.setattr(cuda_timing, "torch", torch)

    def run():
        for _ in range(launches):
            timeline.launch(KERNEL_MS)

    seconds = cuda_timing.GpuStopwatch(None).seconds(run)
    assert 1000 * seconds == pytest.approx(launches * KERNEL_MS)
