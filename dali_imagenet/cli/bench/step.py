"""`dali-imagenet bench step`."""

from collections.abc import Sequence

from dali_imagenet.cli.report import Results, rate, ratio, run_and_print
from dali_imagenet.config.flags import Parser
from dali_imagenet.config.options import OPTIONS
from dali_imagenet.utils.tables import table

_Defaults = tuple[str, int, int, int, tuple[str, ...]]
_GPU_DEFAULTS: _Defaults = ("resnet50", 256, 30, 9, ("default",))
_CPU_DEFAULTS: _Defaults = ("resnet18", 8, 1, 31, ())


def main(argv: Sequence[str]) -> int:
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
    from dali_imagenet.launch.devices import claim_device
    from dali_imagenet.models.registry import find_architecture

    device = claim_device(given.device, World())
    arch, batch_size, steps, rounds, modes = _GPU_DEFAULTS if device.type == "cuda" else _CPU_DEFAULTS
    if given.compile is not None:
        modes = tuple(mode for mode in given.compile or ["default"] if mode != "off")
    arch = given.arch or arch
    crop = given.crop_size or find_architecture(arch).preprocessing(pretrained=False).crop_size
    workload = Workload(
        arch, device, given.precision, given.batch_size or batch_size, crop, given.steps or steps
    )
    return run_and_print(lambda: compare_steps(workload, modes, given.rounds or rounds), _text, given.json)


def _text(results: Results) -> str:
    heading = (
        "{arch} at {crop_size} px, batch {batch_size}, ours in {precision}, on {device}.\n"
        "Median (least to most) of {rounds} rounds of {steps_per_round} step(s)."
    )
    loops = results["loops"]
    peers = list(next(iter(loops.values()))["ratios"])
    rows = [["loop", "images per second", *(f"over {peer}" for peer in peers)]]
    rows += [
        [name, rate(loop["images_per_s"]), *map(ratio, loop["ratios"].values())]
        for name, loop in loops.items()
    ]
    if "host_ms_per_step" in loops["ours"]:
        column = ["host ms a step", *(f"{loop['host_ms_per_step']:.2f}" for loop in loops.values())]
        rows = [[*row, cell] for row, cell in zip(rows, column, strict=True)]
    return "\n".join([heading.format(**results), table(rows), *results["notes"]])
