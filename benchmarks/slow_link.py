"""`bench comm` between two network namespaces on a shaped link, beside torch's DDP. It needs root.

python benchmarks/slow_link.py [100mbit] [100mbit-sparse] [1gbit] [unshaped]
"""

import json
import subprocess
import sys
from statistics import median

from namespaces import DEVICE, two_nodes

# Dense steps at 100 Mbit are too slow for the many rounds that tell sparse ones apart.
ROUNDS = {"100mbit": 3, "100mbit-sparse": 19, "1gbit": 15, "unshaped": 31}
THRESHOLDS = [f"--threshold {elements}" for elements in (0, 100_000, 1_000_000, 5_000_000)]
MERGES = ["--merge delayed", *THRESHOLDS, "--merge adaptive"]
SPARSE = " --density 0.001"
OTHERS = ["--compressor fp16", "--compressor powersgd", "--density auto"]


def measure(case: str) -> dict:
    bandwidth, _, only_sparse = case.partition("-")
    choices = [merge + SPARSE for merge in MERGES]
    if not only_sparse:
        choices += MERGES + OTHERS
    flags = [*(f"--try={choice}" for choice in choices), "--interface", DEVICE, "--json"]
    if not only_sparse:
        flags.append("--peers")
    command = [sys.executable, "-m", "dali_imagenet", "bench", "comm", "--rounds", ROUNDS[case], *flags]
    with two_nodes() as nodes:
        if bandwidth != "unshaped":
            for node in nodes:
                node.limit_to(bandwidth)
        ranks = [
            node.start_rank(rank, nodes[0], *command, stdout=subprocess.PIPE)
            for rank, node in enumerate(nodes)
        ]
        printed, _ = (rank.communicate()[0] for rank in ranks)
    return json.loads(printed)


def report(bandwidth: str, results: dict) -> None:
    choices = results["choices"]

    def time_over(name: str, other: str) -> float:
        return median(a / b for a, b in zip(choices[name]["rounds"], choices[other]["rounds"], strict=True))

    print(f"\n{bandwidth}: computing takes {1e3 * results['compute_s']:.0f} ms a step")
    densities = [SPARSE]
    if "torch DDP" in choices:
        densities = ["", SPARSE]
        for name, choice in choices.items():
            fewer = choices["torch DDP"]["interface_bytes"] / choice["interface_bytes"]
            milliseconds = 1e3 * choice["seconds"]["median"]
            speed = f"{milliseconds:5.0f} ms, {time_over('torch DDP', name):5.2f}x DDP's speed"
            print(f"  {name:38}{speed}, {fewer:4.0f}x fewer bytes, {choice.get('buckets', '?')} bucket(s)")
    for density in densities:
        *fixed, adaptive = (merge + density for merge in MERGES)
        best = max(fixed, key=lambda name: time_over(adaptive, name))
        predicted = choices[adaptive]["predicted_s"] / choices[adaptive]["seconds"]["median"]
        print(
            f"{adaptive}: {time_over(adaptive, best):.2f}x the time of {best}; predicted {predicted:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    for case in sys.argv[1:] or ROUNDS:
        report(case, measure(case))
