"""Living with torchrun's shared store, which outlasts the workers that it restarts."""

import logging
import os
import re
import time
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

log = logging.getLogger(__name__)


def shares_agents_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def without_stale_keys(store: dist.Store, rank: int, size: int, patience: timedelta) -> dist.Store:
    """A part of the store that only these workers use. Elsewhere it has the addresses of dead ones.

    No variable names the attempt alike on all nodes. So each rank leaves a fresh word, which rank 0
    answers with the prefix; an earlier attempt's words get answers that nobody reads.
    """
    word = uuid.uuid4().hex
    if rank > 0:
        store.set(f"meeting/word/{rank}", word)
        word = store.get(f"meeting/answer/{word}").decode()
        store.set(f"{word}/here/{rank}", "")
    awaited, deadline = range(1, size) if rank == 0 else (), time.monotonic() + patience.total_seconds()
    for other in awaited:
        while not store.check([f"{word}/here/{other}"]):
            if time.monotonic() > deadline:
                raise dist.DistStoreError(f"rank {other} did not answer")
            store.set(f"meeting/answer/{store.get(f'meeting/word/{other}').decode()}", word)
            time.sleep(0.002)
    return dist.PrefixStore(word, store)


def warn_if_nodes_cannot_join() -> None:
    """With a shared store the agents do not tell a late node its address. No worker can mend that."""
    if shares_agents_store() and _nodes_may_change(_agents_arguments()):
        log.warning(
            "As torchrun is set up, a failed worker is replaced, but a node that joins later can stall the "
            "job. Set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 in the environment of torchrun, on every node."
        )


def _nodes_may_change(arguments: str) -> bool:
    nodes = re.search(r"--nnodes[= ](\d+)(?::(\d+))?", arguments)
    is_dynamic = re.search(r"--rdzv.backend[= ](?!static)", arguments)
    return bool(nodes and is_dynamic and int(nodes[2] or nodes[1]) > 1)


def _agents_arguments() -> str:
    words = []
    with suppress(OSError):
        words = Path(f"/proc/{os.getppid()}/cmdline").read_text(errors="replace").split("\0")
    for name in ("nnodes", "rdzv_backend"):  # torchrun takes its flags from variables too
        words += [f"--{name}={value}"] if (value := os.environ.get(f"PET_{name.upper()}")) else []
    return " ".join(words)
