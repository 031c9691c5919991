"""`dali-imagenet compare`."""

from collections.abc import Sequence
from pathlib import Path

from dali_imagenet.cli.plot import parse_runs, read_groups, write_plot
from dali_imagenet.config.flags import Parser
from dali_imagenet.run_dir.comparison import Comparison
from dali_imagenet.run_dir.comparison_tables import TABLE_SUFFIXES, as_terminal_text, write_table
from dali_imagenet.run_dir.outputs import claim_file


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet compare",
        "Show scores, times and the settings that differ, and draw the curves. Runs that differ only in "
        "their seed form a group, and each group is compared with the first.",
    )
    parser.add_argument("--table", metavar="FILE", help="also write the table, as .csv, .md or .tex")
    args = parse_runs(parser, argv, "compare.png")
    if args.table is not None and Path(args.table).suffix.lower() not in TABLE_SUFFIXES:
        parser.error(f"--table must end in .csv, .md or .tex, and {args.table!r} does not")
    sets = read_groups(args.runs)
    comparisons = list(map(Comparison, sets))
    print(as_terminal_text(comparisons) + "\n", flush=True)
    if args.table:
        with claim_file(args.table, "--table") as output, output.writing() as path:
            write_table(comparisons, path)
        print(f"Wrote {output.path}.")
    print(f"Wrote {write_plot(sets, args.output)}.")
    return 0
