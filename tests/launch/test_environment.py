"""Reading the rank, world size and master address from torchrun, srun and mpirun."""

import sys
from unittest import mock

import pytest

from dali_imagenet.launch.environment import Placement, master_address, read_placement
from dali_imagenet.launch.process_group import warn_if_nodes_cannot_join
from dali_imagenet.utils import UserError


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


SRUN = "SLURM_PROCID=5 SLURM_LOCALID=1 SLURM_NTASKS=8 SLURM_JOB_ID=41"
MPIRUN = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1"


def set_variables(monkeypatch, variables):
    for assignment in variables.split():
        monkeypatch.setenv(*assignment.split("="))


@pytest.mark.parametrize(
    ("variables", "placement", "host"),
    [
        (f"{SRUN} SLURM_STEP_NODELIST=gpu[007-008,011],fat1", (5, 8, 1), "gpu007"),
        (f"{SRUN} SLURM_STEP_NODELIST=b,a SLURM_STEP_NUM_TASKS=6 WORLD_SIZE=8", (5, 6, 1), "b"),
        (f"{SRUN} SLURM_STEP_NODELIST=r[1-2]n[03,5] PMI_RANK=5 PMI_SIZE=8", (5, 8, 1), "r1n03"),
        (f"{SRUN} SLURM_STEP_NODELIST=one", (5, 8, 1), "127.0.0.1"),
        (f"{SRUN} SLURM_STEP_ID=0 MASTER_ADDR=named", (5, 8, 1), "named"),
        (SRUN, (0, 1, 0), None),  # the batch script itself
        (f"{SRUN} SLURM_STEP_ID=0 SLURM_PTY_PORT=1", (0, 1, 0), None),
        (f"{SRUN} SLURM_STEP_ID=0 RANK=2 WORLD_SIZE=3 MASTER_ADDR=m MASTER_PORT=1", (2, 3, 2), "m"),
        (f"{SRUN} SLURM_STEP_ID=0 {MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=4", (3, 4, 1), "127.0.0.1"),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2", (1, 2, 1), "127.0.0.1"),
    ],
)
def test_srun_and_mpirun(monkeypatch, variables, placement, host):
    set_variables(monkeypatch, variables)
    assert read_placement() == Placement(*placement)
    assert host is None or master_address(read_placement())[0] == host


def test_mpirun_across_nodes_asks_mpi4py_or_else_the_user(monkeypatch):
    set_variables(monkeypatch, f"{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=2")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(UserError, match="-x MASTER_ADDR"):
        master_address(read_placement())
    monkeypatch.setitem(sys.modules, "mpi4py", mock.Mock(**{"MPI.COMM_WORLD.bcast.return_value": "first"}))
    assert master_address(read_placement())[0] == "first"


@pytest.mark.parametrize(
    ("variables", "is_warned"),
    [
        ("TORCHELASTIC_USE_AGENT_STORE=True PET_NNODES=1:4 PET_RDZV_BACKEND=c10d", True),
        ("TORCHELASTIC_USE_AGENT_STORE=False PET_NNODES=1:4 PET_RDZV_BACKEND=c10d", False),
        ("TORCHELASTIC_USE_AGENT_STORE=True PET_NNODES=1 PET_RDZV_BACKEND=c10d", False),
        ("TORCHELASTIC_USE_AGENT_STORE=True PET_NNODES=4", False),
    ],
)
def test_an_elastic_job_that_a_late_node_would_stall_is_told_what_to_set(
    monkeypatch, caplog, variables, is_warned
):
    set_variables(monkeypatch, variables)
    warn_if_nodes_cannot_join()
    assert ("TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1" in caplog.text) == is_warned
