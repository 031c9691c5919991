"""`dali-imagenet bench loader`, `bench step` and `bench comm`."""

import argparse
from collections.abc import Sequence

from dali_imagenet.cli.main import dispatch
from dali_imagenet.cli.output import Results, format_ratio, format_throughput, on_this_rank, run_and_print
from dali_imagenet.config.flags import Parser, parse_train_flags
from dali_imagenet.config.options import OPTIONS, Config
from dali_imagenet.launch.environment import is_launched, read_placement
from dali_imagenet.launch.spawn import spawn_ranks
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.tables import table

_Defaults = tuple[str, int, int, int, tuple[str, ...]]
_GPU_DEFAULTS: _Defaults = ("resnet50", 256, 30, 9, ("default",))
_CPU_DEFAULTS: _Defaults = ("resnet18", 8, 1, 31, ())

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
    commands = {
        "loader": (
            _bench_loader,
            "our loaders and packs beside NVIDIA's stock CPU pipeline and torchvision's",
        ),
        "step": (_bench_step, "our training step beside plain PyTorch loops"),
        "comm": (_bench_comm, "each way of sending gradients, over the real link between the ranks"),
    }
    arguments = list(argv)
    named = next((word for word in reversed(arguments) if word in commands), None)
    if named and arguments[0] not in commands:  # flags may come before the name
        del arguments[-1 - arguments[::-1].index(named)]
        arguments.insert(0, named)
    return dispatch("dali-imagenet bench", commands, arguments)


def _bench_loader(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet bench loader",
        "Measure our loaders on the CPU, from folders and from packs of a sample, beside their peers.",
    )
    parser.add_argument("-d", "--data", metavar="DIR", help="a dataset or one split (default: $IMAGENET_DIR)")
    parser.add_count("-b", "--batch-size", default=64, help="images in a batch")
    parser.add_count("--crop-size", default=224, help="the output's side")
    parser.add_count("--pack-size", default=None, help="the packs' shorter side (default: 256 at 224 px)")
    parser.add_count("-j", "--threads", default=1, help="threads for each loader")
    parser.add_count("--images", default=256, help="images in a round")
    parser.add_count("--rounds", default=15, help="rounds for each loader")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    given = parser.parse(argv)

    from dali_imagenet.bench.baselines.loaders import LoaderSettings
    from dali_imagenet.bench.loader import compare_loaders
    from dali_imagenet.cli.data import open_first_split

    load = LoaderSettings(given.batch_size, given.crop_size, given.threads)
    pack_size = given.pack_size or round(given.crop_size * 256 / 224)
    return run_and_print(
        lambda: compare_loaders(open_first_split(given.data), load, pack_size, given.images, given.rounds),
        _loader_table,
        given.json,
    )


def _loader_table(results: Results) -> str:
    heading = (
        "{data}: {crop_size} px, batch {batch_size}, {threads} thread(s), packs at {pack_size} px.\n"
        "Median (least to most) of {rounds} rounds of {images_per_round} images, from {files} files."
    )
    rows = [
        ["loader", "images per CPU-second", "images per second", f"per CPU-second, over {results['peer']}"]
    ]
    for name, figures in results["loaders"].items():
        rows.append(
            [
                name,
                format_throughput(figures["images_per_cpu_s"]),
                format_throughput(figures["images_per_s"]),
                format_ratio(figures["ratio"]),
            ]
        )
    return "\n".join([heading.format(**results), table(rows), *results["notes"]])


def _bench_step(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet bench step",
        "Measure our training step on a fixed batch, beside plain PyTorch loops. "
        "Where two defaults are given, the first is a GPU's and the second a CPU's.",
    )
    parser.add_argument("-a", "--arch", metavar="NAME", help="(default: resnet50, or resnet18)")
    parser.add_count("-b", "--batch-size", default=None, help="(default: 256, or 8)")
    parser.add_count("--crop-size", default=None, help="(default: the model's)")
    parser.add_argument("--precision", choices=OPTIONS["precision"].choices, default="auto", help="ours")
    parser.add_argument(
        "--compile",
        nargs="*",
        choices=OPTIONS["compile"].choices,
        help="the modes to measure as well (default: default, or none)",
    )
    parser.add_argument("--device", choices=OPTIONS["device"].choices, default="auto")
    parser.add_count("--steps", default=None, help="steps in a round (default: 30, or 1)")
    parser.add_count("--rounds", default=None, help="rounds for each loop (default: 9, or 31)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    given = parser.parse(argv)

    from dali_imagenet.bench.step import Workload, compare_steps
    from dali_imagenet.distributed.world import World
    from dali_imagenet.launch.hardware import select_device
    from dali_imagenet.models.registry import find_architecture

    device = select_device(given.device, World())
    arch, batch_size, steps, rounds, modes = _GPU_DEFAULTS if device.type == "cuda" else _CPU_DEFAULTS
    if given.compile is not None:
        modes = tuple(mode for mode in given.compile or ["default"] if mode != "off")
    arch = given.arch or arch
    crop = given.crop_size or find_architecture(arch).preprocessing(pretrained=False).crop_size
    workload = Workload(
        arch, device, given.precision, given.batch_size or batch_size, crop, given.steps or steps
    )
    return run_and_print(
        lambda: compare_steps(workload, modes, given.rounds or rounds), _step_table, given.json
    )


def _step_table(results: Results) -> str:
    heading = (
        "{arch} at {crop_size} px, batch {batch_size}, ours in {precision}, on {device}.\n"
        "Median (least to most) of {rounds} rounds of {steps_per_round} step(s)."
    )
    loops = results["loops"]
    peers = list(next(iter(loops.values()))["ratios"])
    rows = [["loop", "images per second", *(f"over {peer}" for peer in peers)]]
    rows += [
        [name, format_throughput(loop["images_per_s"]), *map(format_ratio, loop["ratios"].values())]
        for name, loop in loops.items()
    ]
    if "host_ms_per_step" in loops["ours"]:
        column = ["host ms a step", *(f"{loop['host_ms_per_step']:.2f}" for loop in loops.values())]
        rows = [[*row, cell] for row, cell in zip(rows, column, strict=True)]
    return "\n".join([heading.format(**results), table(rows), *results["notes"]])


def _bench_comm(argv: Sequence[str]) -> int:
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
    from dali_imagenet.launch.hardware import cores_for_rank, select_device, set_threads, tune_for_speed
    from dali_imagenet.models.registry import find_architecture
    from dali_imagenet.precision.modes import choose_precision

    def compare(world: World) -> None:
        with world.share_errors():
            device = select_device(given.device, world)
            tune_for_speed(device)
            set_threads(cores_for_rank(world), None, decodes_on_gpu=False)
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

        run_and_print(measure, _comm_table, given.json) if world.is_main else measure()

    return on_this_rank(compare, placement, given.device != "cpu")


def _comm_table(results: Results) -> str:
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
