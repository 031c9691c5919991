"""The step's speed, as far as counting can show it. Benchmarks do the timing."""

import json
import os
import shutil
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import (
    SCRIPT,
    command,
    metrics,
    on_ranks,
    python,
    saved,
    snapshot,
    tiny_flags,
    tiny_plain,
    trainer_of,
)
from torch._dynamo.testing import CompileCounter
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from dali_imagenet import Hook, Trainer
from dali_imagenet.config.flags import parse_train_flags
from dali_imagenet.config.yaml_file import read_config
from dali_imagenet.distributed.buckets import Overlapped
from dali_imagenet.distributed.sync import GradientSync
from dali_imagenet.engine import timer as stages
from dali_imagenet.engine.timer import StepTimer, pool_shares
from dali_imagenet.hooks.progress import Progress
from dali_imagenet.launch import hardware as numa
from dali_imagenet.launch.hardware import (
    bind_to,
    cores_near,
    deterministic_mode,
    share_of_cores,
    tune_for_speed,
)
from dali_imagenet.models import create_model

PRECISIONS = ["fp32", "fp16", "amp", "bf16"]


def steps_that_read_from_the_device(precision, overlapped=False):
    """Of 12 steps, with a log line every 5. These are the calls that would make a GPU's host wait."""
    progress = Progress(None, 5)
    sync = GradientSync(Overlapped(0) if overlapped else None)
    trainer = trainer_of(sizes=[4] * 12, precision=precision, hooks=[progress], sync=sync)
    trainer.train_loader[3][0].mul_(1e6)  # overflows in half precision
    steps, is_over = set(), []
    trainer.hooks.append(Hook())
    trainer.hooks[-1].on_step = lambda _, phase: is_over.append(phase.batches_done)

    class InPython(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("tolist", "numpy", "cpu", "__array__"):
                steps.add(len(is_over))
            return function(*args, **kwargs or {})

    class InTorch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags):
                steps.add(len(is_over))
            return operation(*args, **kwargs or {})

    with InPython(), InTorch():
        trainer.train_epoch()
    return sorted(steps), trainer.precision.metrics().get("skipped_steps", 0)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_nothing_is_read_back_between_log_lines(precision):
    steps, skipped = steps_that_read_from_the_device(precision)
    assert steps == [0, 5, 10, 12] and (skipped > 0) == (precision in ("fp16", "amp"))


@pytest.mark.slow
@pytest.mark.parametrize("overlapped", [False, True])
def test_nor_on_two_ranks(overlapped):
    for steps, _ in on_ranks(2, steps_that_read_from_the_device, "fp16", overlapped):
        assert steps == [0, 5, 10, 12]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16", "amp"])
def test_resnet50_compiles_to_one_graph_once(precision):
    torch.compiler.reset()
    model = create_model("resnet50", 3).to(memory_format=torch.channels_last)
    batches = [(torch.randn(size, 3, 8, 8), torch.randint(3, (size,))) for size in (2, 2, 3)]
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=True)
    trainer = Trainer(
        model,
        optimizer,
        batches[:2],
        batches,
        precision=precision,
        compile="default",
        schedule=lambda at: 1e-3 / (1 + at),
    )
    counter = CompileCounter()
    with torch.compiler.set_stance(force_backend=counter):
        trainer.fit(2)
    assert counter.frame_count == 1 and counter.op_count > 150


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.parametrize("flags", ["--compile --nsteps-update 2", "--compile cudagraphs"])
def test_a_compiled_run_learns_what_an_eager_one_does(data, flags):
    torch.compiler.reset()
    for folder, more in (("eager", ["--compile", "off"]), ("compiled", [])):
        assert command(*tiny_flags(data, folder, "-a", "tiny_plain", *flags.split(), *more)) == 0
    torch.testing.assert_close(
        saved("compiled")["state_dict"], saved("eager")["state_dict"], atol=1e-4, rtol=0
    )


@pytest.mark.slow
def test_a_missing_compiler_is_explained(tmp_path):
    flags = ["--synthetic", "-a", "resnet20", "-b", 2, "--compile"]
    done = python(SCRIPT, *flags, check=False, CXX="/missing", TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache")
    assert done.returncode == 2 and "--compile off" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(("text", "mode"), [("true", "default"), ("no", "off"), ("cudagraphs", "cudagraphs")])
def test_compile_is_a_switch_or_a_mode(text, mode):
    Path("c.yaml").write_text(f"compile: {text}")
    assert read_config(Path("c.yaml")) == parse_train_flags(["--compile", text]) == {"compile": mode}


def test_a_synthetic_run_needs_no_data_and_keeps_apart_from_real_runs():
    flags = [
        "--synthetic",
        "-a",
        "tiny",
        "--crop-size",
        16,
        "-b",
        4,
        "--synthetic-steps",
        5,
        "--nsteps-update",
        2,
    ]
    assert command(*flags, "--epochs", 1) == 0
    folder = Path("checkpoints/imagenet/tiny_FP32_synthetic")
    assert command("--resume", folder, "--epochs", 3) == 0
    first, _, last = metrics(folder)
    assert (
        last["train_samples"] == 40
        and saved(folder)["step"] == 15
        and last["train_loss"] < first["train_loss"]
    )


def test_deterministic_trades_autotuning_and_tf32_and_is_undone(monkeypatch, data, request):
    switches = [(torch.backends.cudnn, "benchmark"), (torch.backends.cudnn, "allow_tf32")]
    switches.append((torch.backends.cuda.matmul, "allow_tf32"))
    for owner, name in switches:
        request.addfinalizer(partial(setattr, owner, name, getattr(owner, name)))
    for wanted in (True, False):
        with deterministic_mode(wanted):
            tune_for_speed(torch.device("cuda"))
        assert [getattr(*switch) for switch in switches] == [not wanted] * 3
    seen = []
    monkeypatch.setattr(
        Trainer, "_prepare_step", lambda *_: seen.append(torch.are_deterministic_algorithms_enabled())
    )
    assert command(*tiny_flags(data, "run", "--deterministic", "--test")) == 0
    assert set(seen) == {True} and not torch.are_deterministic_algorithms_enabled()


def test_the_cores_near_a_gpu(tmp_path):
    for address, text in {"0000:17:00.0": "0-2,8,10-11\n", "0000:18:00.0": "\n"}.items():
        (tmp_path / address).mkdir()
        (tmp_path / address / "local_cpulist").write_text(text)
    assert cores_near("0000:17:00.0", tmp_path) == {0, 1, 2, 8, 10, 11}
    assert cores_near("0000:18:00.0", tmp_path) == cores_near("0000:19:00.0", tmp_path) == set()


def test_cores_next_to_no_gpu_are_shared_out(tmp_path):
    """A DGX A100: two sockets of four NUMA nodes, with two GPUs on every other node."""
    cores = [set(range(16 * node, 16 * node + 16)) for node in range(8)]
    for node in range(8):
        (folder := tmp_path / f"node{node}").mkdir()
        (folder / "cpulist").write_text(f"{16 * node}-{16 * node + 15}\n")
        distances = (10 if other == node else 12 if other // 4 == node // 4 else 32 for other in range(8))
        (folder / "distance").write_text(" ".join(map(str, distances)))
    near = [cores[node] for node in (3, 3, 1, 1, 7, 7, 5, 5)]
    shares = [share_of_cores(own, near, tmp_path) for own in near]
    assert Counter(core for share in shares for core in share) == dict.fromkeys(range(128), 2)
    for own, share in zip(near, shares, strict=True):
        assert own < share and len(share) == 32 and len({core // 64 for core in share}) == 1
    assert share_of_cores(cores[3], [cores[3]], tmp_path) == set(range(128))
    assert share_of_cores(cores[3], [cores[3]], tmp_path / "unknown") == cores[3]


@pytest.mark.gpu
@pytest.mark.parametrize(("flags", "count"), [([], 1), (["--no-numa-bind"], 0)])
def test_a_flag_turns_binding_off(monkeypatch, flags, count):
    bound = []
    monkeypatch.setattr(numa, "cores_near", lambda address: {0})
    monkeypatch.setattr(numa, "bind_to", bound.append)
    assert (
        command("--synthetic", "--synthetic-steps", 1, "-a", "tiny", "--crop-size", 8, "--test", *flags) == 0
    )
    assert len(bound) == count


def affinities_after_binding():
    last, seen = max(os.sched_getaffinity(0)), []
    for cores in (set(), {last + 1}, {last, last + 1}):
        bind_to(cores)
        threads = psutil.Process().threads()
        seen.append({frozenset(os.sched_getaffinity(thread.id)) for thread in threads})
    return seen


@pytest.mark.slow
def test_binding_narrows_every_thread_and_never_leaves_a_rank_without_cores():
    allowed = frozenset(os.sched_getaffinity(0))
    assert on_ranks(1, affinities_after_binding) == [[{allowed}, {allowed}, {frozenset([max(allowed)])}]]


def test_time_goes_to_the_stage_that_took_it(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(stages, "time", SimpleNamespace(perf_counter=lambda: clock.now))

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
    figures = trainer.train_epoch()
    assert [figures[f"{name}_share"] for name in ("data", "compute", "communication")] == pytest.approx(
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
    stopwatch = StepTimer(torch.device("cuda"))
    assert list(stopwatch.waiting_for("ab")) == ["a", "b"]
    assert stopwatch.finish() == pytest.approx({"data": (1 + 5 + 9) / 25, "forward": (3 + 7) / 25})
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

    monkeypatch.setattr(stages, "time", SimpleNamespace(perf_counter=lambda: clock.host / 1000))
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    monkeypatch.setattr(torch.cuda.nvtx, "range", nullcontext)
    stopwatch = StepTimer(torch.device("cuda"))
    for step in stopwatch.waiting_for(range(2000)):
        for stage in ("backward", stages.HOOKS):
            clock.host, clock.gpu = clock.host + on_host, clock.gpu + on_gpu
            stopwatch.enter(stage)
        if step % reads_every == 0:
            clock.host = max(clock.host, clock.gpu)
    assert stopwatch.finish().get("host", 0) == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(("flags", "remedy"), [([], "Try --cuda-graph"), (["--cuda-graph"], "or --compile")])
def test_that_share_is_not_called_computing_and_its_cure_is_named(data, monkeypatch, capsys, flags, remedy):
    monkeypatch.setattr(StepTimer, "finish", lambda _: {"data": 0.1, "host": 0.6})
    assert command(*tiny_flags(data, "run", "--test", *flags)) == 0
    printed = capsys.readouterr().out
    assert "60% waiting for the host, 30% computing" in printed and metrics("run")[0]["host_share"] == 0.6
    assert "The GPU waits for the host" in printed and remedy in printed


def test_waiting_for_a_rank_that_waits_for_data_is_not_communication():
    shares = pool_shares([{"data": 0.6, "communication": 0.1}, {"data": 0.0, "communication": 0.7}])
    assert shares == pytest.approx({"data_share": 0.6, "compute_share": 0.3, "communication_share": 0.1})


@pytest.mark.parametrize(
    ("data_share", "communication", "expected"),
    [
        (0.05, 0.05, None),
        (0.5, 0.2, "Data holds the run back. Try --loader torch, or a pack"),
        (0.2, 0.5, "--merge adaptive"),
    ],
)
def test_each_epoch_reports_its_shares_with_at_most_one_line_of_advice(
    data, monkeypatch, capsys, data_share, communication, expected
):
    monkeypatch.setattr(StepTimer, "finish", lambda _: {"data": data_share, "communication": communication})
    assert command(*tiny_flags(data, "run", "--test")) == 0
    printed = capsys.readouterr().out
    assert f"{data_share:.0%} waiting for data" in printed and metrics("run")[0]["data_share"] == data_share
    lines = [line for line in printed.splitlines() if "holds the run back" in line]
    assert [expected in line for line in lines] == ([True] if expected else [])


def test_prof_writes_a_trace_of_ten_steps_and_leaves_the_run_alone(data):
    assert command(*tiny_flags(data, "run", "--test")) == 0
    before = snapshot("run")
    assert command(*tiny_flags(data, "run", "-b", 2, "--prof")) == 0
    after = snapshot("run")
    events = json.loads(after.pop(Path("run/trace.json")))["traceEvents"]
    ranges = Counter(event["name"] for event in events if event.get("cat") == "user_annotation")
    assert after == before and (ranges["forward"], ranges["backward"], ranges["update"]) == (20, 10, 10)
