"""Two nodes on one machine: network namespaces, joined by a link of their own. It needs root and iproute2."""

import os
import shutil
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

DEVICE = "link0"


@dataclass(frozen=True)
class Node:
    name: str
    address: str

    @property
    def prefix(self) -> list[str]:
        """Put this before a command to run the command on this node."""
        return ["ip", "netns", "exec", self.name, "env", f"GLOO_SOCKET_IFNAME={DEVICE}"]

    def run(self, *command: str) -> str:
        return subprocess.run([*self.prefix, *command], check=True, capture_output=True, text=True).stdout

    def limit_to(self, bandwidth: str) -> None:
        """Limit the node's outgoing bandwidth, for example to `100mbit`."""
        self.run(*f"tc qdisc replace dev {DEVICE} root tbf rate {bandwidth} burst 256kb latency 50ms".split())

    def start_rank(self, rank: int, host: "Node", *command: object, **options: Any) -> subprocess.Popen:
        """Start one of two ranks on this node. `host` is the node of rank 0."""
        variables = f"RANK={rank} LOCAL_RANK=0 WORLD_SIZE=2 MASTER_ADDR={host.address} MASTER_PORT=29500"
        return subprocess.Popen([*self.prefix, *variables.split(), *map(str, command)], **options)

    def power_off(self) -> None:
        """Kill every process at once."""
        listed = subprocess.run(["ip", "netns", "pids", self.name], capture_output=True, text=True)
        if processes := listed.stdout.split():
            subprocess.run(["sh", "-c", 'kill -9 "$@"', "sh", *processes], capture_output=True)


def can_make_nodes() -> bool:
    if os.geteuid() != 0 or not shutil.which("ip"):
        return False
    try:
        with two_nodes():
            return True
    except subprocess.CalledProcessError:
        return False


@contextmanager
def two_nodes() -> Iterator[tuple[Node, Node]]:
    stem = f"dali-{uuid.uuid4().hex[:8]}"
    first, second = (Node(f"{stem}-{number}", f"10.77.0.{number}") for number in (1, 2))
    with ExitStack() as cleanup:
        for node in (first, second):
            subprocess.run(["ip", "netns", "add", node.name], check=True, capture_output=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", node.name])
            cleanup.callback(node.power_off)
        first.run("ip", "link", "add", DEVICE, "type", "veth", "peer", "name", DEVICE, "netns", second.name)
        for node in (first, second):
            node.run("ip", "address", "add", f"{node.address}/24", "dev", DEVICE)
            for device in (DEVICE, "lo"):
                node.run("ip", "link", "set", device, "up")
        yield first, second


def elastic_agent(node: Node, host: Node, nodes: str = "1:2") -> list[str]:
    """torchrun's arguments for one worker on `node`, with timers that notice a loss in seconds."""
    timers = "last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=3"
    return [
        "-m",
        "torch.distributed.run",
        f"--nnodes={nodes}",
        "--nproc-per-node=1",
        "--max-restarts=10",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={host.address}:29400",
        f"--local-addr={node.address}",
        f"--rdzv-conf=is_host={int(node == host)},{timers}",
    ]
