"""`bench comm` between two network namespaces on a shaped link, beside torch's DDP. It takes root.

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
    rate, _, only_sparse = case.partition("-")
    choices = [merge + SPARSE for merge in MERGES] + ([] if only_sparse else [*MERGES, *OTHERS])
    flags = [*(f"--try={flags}" for flags in choices), "--interface", DEVICE, "--json"]
    flags += [] if only_sparse else ["--peers"]
    command = [sys.executable, "-m", "dali_imagenet", "bench", "comm", "--rounds", ROUNDS[case], *flags]
    with two_nodes() as nodes:
        for node in nodes if rate != "unshaped" else ():
            node.limit_to(rate)
        ranks = [
            node.start_rank(rank, nodes[0], *command, stdout=subprocess.PIPE)
            for rank, node in enumerate(nodes)
        ]
        printed, _ = (rank.communicate()[0] for rank in ranks)
    return json.loads(printed)


def report(rate: str, results: dict) -> None:
    choices = results["choices"]

    def time_over(name: str, other: str) -> float:
        return median(a / b for a, b in zip(choices[name]["rounds"], choices[other]["rounds"], strict=True))

    print(f"\n{rate}: computing takes {1e3 * results['compute_s']:.0f} ms a step")
    for name, choice in choices.items() if "torch DDP" in choices else ():
        fewer = choices["torch DDP"]["interface_bytes"] / choice["interface_bytes"]
        speed = (
            f"{1e3 * choice['seconds']['median']:5.0f} ms, {time_over('torch DDP', name):5.2f}x DDP's speed"
        )
        print(f"  {name:38}{speed}, {fewer:4.0f}x fewer bytes, {choice.get('buckets', '?')} bucket(s)")
    for density in ("", SPARSE) if "torch DDP" in choices else (SPARSE,):
        *fixed, adaptive = (merge + density for merge in MERGES)
        best = max(fixed, key=lambda name: time_over(adaptive, name))
        foreseen = choices[adaptive]["predicted_s"] / choices[adaptive]["seconds"]["median"]
        print(
            f"{adaptive}: {time_over(adaptive, best):.2f}x the time of {best}; predicted {foreseen:.2f}x",
            flush=True,
        )


if __name__ == "__main__":
    for link_rate in sys.argv[1:] or ROUNDS:
        report(link_rate, measure(link_rate))
