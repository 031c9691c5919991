"""Seconds without training after a killed worker, a lost node and a joining one; and the stall of a save.

python benchmarks/recovery.py [ROUNDS]    # as root: the nodes are network namespaces
"""

import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import torch
from namespaces import elastic_agent, two_nodes
from watching import STEP, Watched, small_job

from dali_imagenet import Trainer
from dali_imagenet.models import create_model
from dali_imagenet.pipelines.tools.synthetic import draw_dataset
from dali_imagenet.utils import save_checkpoint


def recovery_times(temp_dir: Path, rounds: int) -> dict[str, list[float]]:
    draw_dataset(temp_dir / "data")
    job = small_job(temp_dir / "data", "-c", "run", "--epochs", 10_000, "--checkpoint-every", 5)
    seconds = defaultdict(list)
    with two_nodes() as nodes:

        def agent(number: int) -> Watched:
            command = [*nodes[number].prefix, sys.executable, *elastic_agent(nodes[number], nodes[0]), *job]
            return Watched(command, temp_dir / str(number), TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")

        def until_training(event: str, ranks: int, since: float) -> None:
            described = first.wait_for(f"Ranks: {ranks} ", since)
            seconds[event].append(first.wait_for(STEP, described) - since)
            time.sleep(2)

        first, second = agent(0), agent(1)
        until_training("a new job", 2, first.started)
        for _ in range(rounds):
            second.children()[0].kill()
            until_training("a killed worker", 2, time.monotonic())
            nodes[1].power_off()
            until_training("a lost node", 1, time.monotonic())
            second = agent(1)
            until_training("a joining node", 2, second.started)
    return seconds


def save_times(temp_dir: Path) -> tuple[float, float]:
    """For ResNet-50: the seconds to copy the state, which stalls training, and to copy and write it."""
    model = create_model("resnet50")
    batches = [(torch.randn(2, 3, 64, 64), torch.zeros(2, dtype=torch.int64))]
    trainer = Trainer(model, torch.optim.SGD(model.parameters(), 0.01, 0.9), batches)
    trainer.train_epoch()
    copies, wholes = [], []
    for _ in range(9):
        started = time.perf_counter()
        state = trainer.state_dict()
        copies.append(time.perf_counter() - started)
        save_checkpoint(state, checkpoint=temp_dir)
        wholes.append(time.perf_counter() - started)
    return median(copies), median(wholes)


def main(rounds: int, temp_dir: Path) -> None:
    copy, whole = save_times(temp_dir)
    print(f"A save stalls the loop for {copy:.3f} s, {copy / whole:.2f}x the {whole:.3f} s that it takes.")
    times = recovery_times(temp_dir, rounds)
    for event, seconds in times.items():
        ratio = median(seconds) / times["a new job"][0]
        print(f"{event}: {median(seconds):.0f} s ({min(seconds):.0f} to {max(seconds):.0f}), {ratio:.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 3, Path(folder))
