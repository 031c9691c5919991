"""Kill a two-rank run again and again, and compare its results with those of an uninterrupted run.

python benchmarks/kills.py [KILLS] [FLAGS OF TRAIN ...]
"""

import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
import torch
from watching import STEP, Watched, small_job

from dali_imagenet.pipelines.tools.synthetic import draw_dataset
from dali_imagenet.utils.run_files import BEST, LATEST, LOG

MAX_TRAINING_SECONDS = 1.5


def kill_once(job: Watched, rng: random.Random, start_up: float) -> float | None:
    """Kill one rank, or everything. Returns the seconds that it took to reach a step, if it did."""
    first_step = None
    if rng.random() < 0.2:
        time.sleep(rng.uniform(0.5, 1) * start_up)
    else:
        first_step = job.wait_for(STEP) - job.started
        time.sleep(rng.uniform(0, MAX_TRAINING_SECONDS))
    ranks = job.children()
    victims = [*ranks, job.process] if rng.random() < 0.5 else [rng.choice(ranks)]
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    if job.process.wait() == 0:
        raise SystemExit("The run finished before the last kill. Give it more --epochs.")
    psutil.wait_procs(ranks, timeout=10)
    return first_step


def differences(whole: Path, killed: Path) -> list[str]:
    found = []
    if (whole / LOG).read_bytes() != (killed / LOG).read_bytes():
        found.append(LOG)
    for name in (LATEST, BEST):
        files = [torch.load(folder / name, weights_only=True) for folder in (whole, killed)]
        try:
            parts = ([file["state_dict"], file["optimizer"]["state"]] for file in files)
            torch.testing.assert_close(*parts, rtol=0, atol=0)
        except AssertionError:
            found.append(name)
    return found


def main(kills: int, flags: list[str], temp_dir: Path) -> int:
    draw_dataset(temp_dir / "data")
    settings = ["--nproc", 2, "--epochs", kills, "--checkpoint-every", 2, "--resume", "auto", *flags]

    def start(run: str) -> Watched:
        return Watched([sys.executable, *small_job(temp_dir / "data", "-c", run, *settings)], temp_dir)

    whole = start("whole")
    start_up = whole.wait_for(STEP) - whole.started
    whole.process.wait()
    rng, restarts, moments = random.Random(0), [], Counter[str]()
    for _ in range(kills):
        seconds = kill_once(start("killed"), rng, start_up)
        if seconds is None:
            moments["while starting"] += 1
        else:
            restarts.append(seconds)
            in_a_save = any((temp_dir / "killed").glob(".*.partial"))
            moments["in a save" if in_a_save else "in training"] += 1
    start("killed").process.wait()

    print(f"{kills} kills: {', '.join(f'{count} {moment}' for moment, count in moments.items())}.")
    print(f"To the first step: {median(restarts):.1f} s, {median(restarts) / start_up:.2f}x a new run's.")
    different = differences(temp_dir / "whole", temp_dir / "killed")
    print(f"DIFFERENT: {', '.join(different)}" if different else "Weights, momentum and log are identical.")
    return int(bool(different))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else 50, sys.argv[2:], Path(folder)))
