"""The choice of device, CPU quotas, NUMA binding and deterministic mode."""

import math
import os
from collections import Counter
from functools import partial

import psutil
import pytest
import torch
from support import (
    command,
    on_ranks,
    tiny_flags,
)

from dali_imagenet import Trainer
from dali_imagenet.distributed.world import World
from dali_imagenet.launch import hardware
from dali_imagenet.launch.hardware import (
    bind_to,
    cores_near,
    cpu_quota,
    deterministic_mode,
    fair_share,
    share_of_cores,
    tune_for_speed,
)
from dali_imagenet.utils import UserError


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ([("a", "g0"), ("a", "g1"), ("a", "g0")], "Ranks 0 and 2 are on the same GPU of a.*nproc_per_node=2"),
        ([("a", "g0"), ("b", None)], "Rank 1 on b has no GPU"),
    ],
)
def test_clashing_devices_are_refused(claims, message):
    hardware.check_devices([("a", "g0"), ("a", "g1"), ("b", "g2")])
    hardware.check_devices([("a", None), ("a", None)])
    with pytest.raises(UserError, match=message):
        hardware.check_devices(claims)


def test_auto_takes_the_cpu_only_where_there_is_no_gpu(monkeypatch):
    assert hardware.select_device("auto", World()) == torch.device("cpu")
    monkeypatch.setattr(hardware, "machine_has_gpu", lambda: True)
    with pytest.raises(UserError, match="has a GPU, but CUDA cannot open it"):
        hardware.select_device("auto", World())
    assert hardware.select_device("cpu", World()) == torch.device("cpu")


@pytest.mark.parametrize(
    ("neighbors", "quota", "expected"),
    [
        ([range(96)] * 8, math.inf, 12),
        ([range(12), range(12, 24)], math.inf, 12),  # bound to cores of their own
        ([range(96)] * 4, 16, 4),  # a container's quota
        ([range(2)] * 8, math.inf, 1),
        ([range(9)] * 3, math.inf, 3),
    ],
)
def test_a_ranks_share_of_the_cores(neighbors, quota, expected):
    assert fair_share(set(neighbors[0]), [set(cores) for cores in neighbors], quota) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "250000 100000"}, 2.5),
        ({"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_cgroup_quotas(tmp_path, files, expected):
    for name, content in {**files, "membership": "0::/job/step"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert cpu_quota(tmp_path, tmp_path / "membership") == expected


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
