"""`dali-imagenet bench comm`."""

import argparse
from collections.abc import Sequence

from dali_imagenet.cli.ranks import on_this_rank
from dali_imagenet.cli.report import Results, run_and_print
from dali_imagenet.config.flags import Parser, parse_train_flags
from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.launch.environment import is_launched, read_placement
from dali_imagenet.launch.spawn import spawn_ranks
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.tables import table

_CHOICES = (
    "--threshold 5000000",
    "--compressor fp16",
    "--compressor bf16",
    "--compressor powersgd",
    "--density 0.001",
    "--density 0.001 --merge adaptive",
    "--density auto",
)


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet bench comm",
        "Time each way of sending gradients over the real link, on a fixed batch. Start it as you would "
        "start train. Where two defaults are given, the first is a GPU's and the second a CPU's.",
    )
    parser.add_argument("-a", "--arch", metavar="NAME", help="(default: resnet50, or resnet18)")
    parser.add_count("-b", "--batch-size", default=None, help="(default: 128, or 4)")
    parser.add_count("--crop-size", default=None, help="(default: the model's, or at most 64)")
    parser.add_argument("--precision", choices=OPTIONS["precision"].choices, help="(default: auto, or fp32)")
    parser.add_argument("--device", choices=OPTIONS["device"].choices, default="auto")
    parser.add_argument(
        "--try",
        dest="choices",
        action="append",
        metavar="FLAGS",
        help="instead of the usual: --try='--density 0.01'",
    )
    parser.add_argument("--peers", action="store_true", help="also time torch's DDP and its hooks")
    parser.add_argument("--interface", metavar="NAME", help="also count the bytes that leave through this")
    parser.add_count("--rounds", default=5, help="turns for each choice")
    parser.add_count("--nproc", default=None, help="start N local ranks without a launcher")
    parser.add_argument("--local-rank", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    given = parser.parse(argv)
    for flags in given.choices or ():
        Config(**{name: value for name, value in parse_train_flags(flags.split()).items() if name in OPTIONS})
    if (given.nproc or 1) > 1 and not is_launched():
        return spawn_ranks(given.nproc, ["bench", "comm", *argv])
    placement = read_placement(given.local_rank)
    if placement.world_size == 1:
        raise UserError("There is no link to measure on one rank. Use a launcher, or --nproc 2.")

    from dali_imagenet.bench.comm import compare_syncs
    from dali_imagenet.bench.step import Workload
    from dali_imagenet.distributed.world import World
    from dali_imagenet.launch.cores import claim_cores, set_threads
    from dali_imagenet.launch.devices import claim_device
    from dali_imagenet.launch.tuning import tune_for_speed
    from dali_imagenet.models.registry import find_architecture
    from dali_imagenet.precision.modes import choose_precision

    def compare(world: World) -> None:
        with world.sharing_errors():
            device = claim_device(given.device, world)
            tune_for_speed(device)
            set_threads(claim_cores(world), None, decodes_on_gpu=False)
            arch, size, precision = (
                ("resnet50", 128, "auto") if device.type == "cuda" else ("resnet18", 4, "fp32")
            )
            crop = find_architecture(given.arch or arch).preprocessing(pretrained=False).crop_size
        precision = choose_precision(given.precision or precision, device).name
        crop = given.crop_size or (crop if device.type == "cuda" else min(crop, 64))
        workload = Workload(given.arch or arch, device, precision, given.batch_size or size, crop, 1)

        def measure() -> Results:
            return compare_syncs(
                workload, given.choices or _CHOICES, given.rounds, given.peers, given.interface, world
            )

        run_and_print(measure, _text, given.json) if world.is_leader else measure()

    return on_this_rank(compare, placement, given.device != "cpu")


def _text(results: Results) -> str:
    link, best, choices = results["link"], results["best"], results["choices"]
    measured = [["choice", "step, ms", "predicted", "speed-up", "MB sent by a rank"]]
    scaling = [["choice", *(f"{ranks} ranks" for ranks in next(iter(choices.values()))["predicted_s_at"])]]
    for name, choice in choices.items():
        sent, is_ours = choice.get("interface_bytes", choice.get("bytes")), "bytes" in choice
        step = "{:.0f} ({:.0f} to {:.0f})".format(*(1e3 * value for value in choice["seconds"].values()))
        predicted = f"{1e3 * choice['predicted_s']:.0f}" if is_ours else ""
        measured.append(
            [
                name,
                step,
                predicted,
                f"{choice['speed_up']['median']:.2f}x",
                f"{sent / 1e6:.3g}" if sent else "",
            ]
        )
        if is_ours:
            scaling.append(
                [name, *(f"{results['compute_s'] / s:.0%}" for s in choice["predicted_s_at"].values())]
            )
    compressed = f"With compression, which changes the results: {best['compressed']}"
    heading = "{arch} at {crop_size} px, batch {batch_size}, on {ranks} ranks ({device}); {rounds} rounds."
    speed = f"{1e3 * link['latency_s']:.2g} ms a message, {link['all_reduce_bits_per_s'] / 1e9:.3g} Gbit/s"
    return "\n".join(
        [
            heading.format(**results),
            f"All-reduce: {speed}. Computing a step takes {1e3 * results['compute_s']:.0f} ms.\n",
            table(measured),
            f"\nBest flags: {best['exact']}",
            compressed if best["compressed"] != best["exact"] else "Compression does not pay here.",
            "\nA prediction, not a measurement: the share of a step spent computing, on rings of this link.",
            table(scaling),
        ]
    )
