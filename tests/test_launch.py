import math

import pytest
import torch

from dali_imagenet.launch import devices
from dali_imagenet.launch.cores import cpu_quota, fair_share
from dali_imagenet.launch.environment import Placement, read_placement
from dali_imagenet.parallel.world import World
from dali_imagenet.utils import UserError


@pytest.mark.parametrize(
    ("claims", "message"),
    [
        ([("a", "g0"), ("a", "g1"), ("a", "g0")], "Ranks 0 and 2 are on the same GPU of a.*nproc_per_node=2"),
        ([("a", "g0"), ("b", None)], "Rank 1 on b has no GPU"),
    ],
)
def test_clashing_devices_are_refused(claims, message):
    devices.check_claims([("a", "g0"), ("a", "g1"), ("b", "g2")])
    devices.check_claims([("a", None), ("a", None)])
    with pytest.raises(UserError, match=message):
        devices.check_claims(claims)


def test_auto_takes_the_cpu_only_where_there_is_no_gpu(monkeypatch):
    assert devices.claim_device("auto", World()) == torch.device("cpu")
    monkeypatch.setattr(devices, "machine_has_gpu", lambda: True)
    with pytest.raises(UserError, match="has a GPU, but CUDA cannot open it"):
        devices.claim_device("auto", World())
    assert devices.claim_device("cpu", World()) == torch.device("cpu")


@pytest.mark.parametrize(
    ("neighbours", "quota", "expected"),
    [
        ([range(96)] * 8, math.inf, 12),
        ([range(12), range(12, 24)], math.inf, 12),  # bound to cores of their own
        ([range(96)] * 4, 16, 4),  # a container's quota
        ([range(2)] * 8, math.inf, 1),
        ([range(9)] * 3, math.inf, 3),
    ],
)
def test_a_ranks_share_of_the_cores(neighbours, quota, expected):
    assert fair_share(set(neighbours[0]), [set(cores) for cores in neighbours], quota) == expected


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


def test_the_launchers_variables(monkeypatch):
    assert read_placement() == Placement(0, 1, 0)
    monkeypatch.setenv("WORLD_SIZE", "16")
    with pytest.raises(UserError, match="not RANK"):
        read_placement()
    for name, value in {"RANK": "11", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    assert read_placement(local_rank_flag=3) == Placement(11, 16, 3)
    monkeypatch.setenv("LOCAL_RANK", "4")
    assert read_placement(local_rank_flag=3) == Placement(11, 16, 4)
