"""StepTimer: the shares of a step's time, on a CPU and on a mocked GPU."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from support import (
    tiny_plain,
    trainer_of,
)

from dali_imagenet.engine import timer
from dali_imagenet.engine.timer import StepTimer, pool_shares


def test_time_goes_to_the_stage_that_took_it(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def spend(seconds):
        clock.now += seconds

    class SlowLoader(list):
        def __iter__(self):
            for batch in super().__iter__():
                spend(5)
                yield batch

    trainer = trainer_of(tiny_plain)
    trainer.train_loader = SlowLoader(trainer.train_loader)
    trainer.model.register_forward_hook(lambda *_: spend(3))
    trainer.sync.active = True
    monkeypatch.setattr(trainer.sync, "finish", lambda: spend(2))
    metrics = trainer.train_epoch()
    assert [metrics[f"{name}_share"] for name in ("data", "compute", "communication")] == pytest.approx(
        [0.5, 0.3, 0.2]
    )


def test_on_a_gpu_events_are_read_only_once_they_have_happened(monkeypatch):
    events = []

    class Event:
        def __init__(self, enable_timing):
            self.milliseconds, self.happened = len(events) ** 2, False
            events.append(self)

        def record(self, stream):
            for earlier in events[:-3]:  # the GPU lags behind the host
                earlier.happened = True

        def query(self):
            return self.happened

        def synchronize(self):
            assert self is events[-1] and len(events) == 6
            for event in events:
                event.happened = True

        def elapsed_time(self, end):
            assert self.happened and end.happened
            return end.milliseconds - self.milliseconds

    ranges = []
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", ranges.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: ranges.append("/"))
    step_timer = StepTimer(torch.device("cuda"))
    assert list(step_timer.waiting_for("ab")) == ["a", "b"]
    assert step_timer.finish() == pytest.approx({"data": (1 + 5 + 9) / 25, "forward": (3 + 7) / 25})
    assert " ".join(ranges) == "data / forward / data / forward / data /"


@pytest.mark.parametrize(
    ("on_host", "on_gpu", "reads_every", "share"),
    [(10, 2, 10, 1), (10, 2, 1000, 1), (2, 10, 10, 0), (2, 10, 1, 0), (9, 10, 1000, 0), (0.1, 3, 10, 0)],
)
def test_the_share_in_which_the_gpu_waits_for_the_host(monkeypatch, on_host, on_gpu, reads_every, share):
    """A model of a stream, in milliseconds: a stage's work ends no sooner than its last launch."""
    clock = SimpleNamespace(host=0.0, gpu=0.0)

    class Event:
        def __init__(self, enable_timing):
            self.time = clock.gpu = max(clock.gpu, clock.host)

        def record(self, stream):
            pass

        def query(self):
            return self.time <= clock.host

        def synchronize(self):
            clock.host = max(clock.host, self.time)

        def elapsed_time(self, end):
            return (end.time - self.time) * 1.0001  # its clock drifts

    monkeypatch.setattr(timer, "time", SimpleNamespace(perf_counter=lambda: clock.host / 1000))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    monkeypatch.setattr(torch.cuda.nvtx, "range", nullcontext)
    step_timer = StepTimer(torch.device("cuda"))
    for step in step_timer.waiting_for(range(2000)):
        for stage in ("backward", timer.HOOKS):
            clock.host, clock.gpu = clock.host + on_host, clock.gpu + on_gpu
            step_timer.enter(stage)
        if step % reads_every == 0:
            clock.host = max(clock.host, clock.gpu)
    assert step_timer.finish().get("host", 0) == pytest.approx(share, abs=0.02)


def test_waiting_for_a_rank_that_waits_for_data_is_not_communication():
    shares = pool_shares([{"data": 0.6, "communication": 0.1}, {"data": 0.0, "communication": 0.7}])
    assert shares == pytest.approx({"data_share": 0.6, "compute_share": 0.3, "communication_share": 0.1})
