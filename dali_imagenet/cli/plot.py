"""`dali-imagenet plot`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from dali_imagenet.config.flags import Parser
from dali_imagenet.run_dir.groups import Group, Run, by_validation_set, group_runs
from dali_imagenet.run_dir.outputs import claim_file
from dali_imagenet.run_dir.plots import draw_groups
from dali_imagenet.utils.run_files import CURVES, LOG, METRICS


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet plot",
        "Draw loss, accuracy, learning rate and throughput by epoch. Runs that differ only in their seed "
        "become one line with a band.",
    )
    args = parse_runs(parser, argv, CURVES)
    print(f"Wrote {write_plot(read_groups(args.runs), args.output)}.")
    return 0


def read_groups(names: Sequence[str]) -> list[list[Group]]:
    """The runs' groups, by validation set."""
    runs = [Run(name) for name in dict.fromkeys(name.rstrip("/") for name in names)]
    return by_validation_set(group_runs(runs))


def write_plot(sets: Sequence[Sequence[Group]], wanted: str) -> Path:
    """Return where it was written."""
    are_several = sum(bool(groups[0].runs[0].settings) for groups in sets) > 1
    lines = {}
    for number, groups in enumerate(sets, start=1):
        for group in groups:
            notes = [f"{len(group.runs)} runs"] if len(group.runs) > 1 else []
            if are_several and group.runs[0].settings:
                notes.append(f"validation set {number}")
            lines[f"{group.name} ({', '.join(notes)})" if notes else group.name] = group.histories
    with claim_file(wanted, "-o") as output, output.writing() as path:
        draw_groups(lines, path)
    return output.path


def parse_runs(parser: Parser, argv: Sequence[str], default_output: str) -> argparse.Namespace:
    parser.add_argument("runs", nargs="+", metavar="RUN", help=f"a run's folder, {METRICS} or {LOG}")
    parser.add_argument(
        "-o",
        "--output",
        default=default_output,
        metavar="FILE",
        help="PNG, SVG or PDF (default: %(default)s)",
    )
    args = parser.parse(argv)
    if Path(args.output).suffix.lower() not in (".png", ".svg", ".pdf"):
        parser.error(f"-o must end in .png, .svg or .pdf, and {args.output} does not")
    return args
