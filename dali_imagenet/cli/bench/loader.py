"""`dali-imagenet bench loader`."""

from collections.abc import Sequence

from dali_imagenet.cli.report import Results, rate, ratio, run_and_print
from dali_imagenet.config.flags import Parser
from dali_imagenet.utils.tables import table


def main(argv: Sequence[str]) -> int:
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

    from dali_imagenet.bench.baselines.loaders import Load
    from dali_imagenet.bench.loader import compare_loaders
    from dali_imagenet.cli.data.opening import open_first_split

    load = Load(given.batch_size, given.crop_size, given.threads)
    pack_size = given.pack_size or round(given.crop_size * 256 / 224)
    return run_and_print(
        lambda: compare_loaders(open_first_split(given.data), load, pack_size, given.images, given.rounds),
        _text,
        given.json,
    )


def _text(results: Results) -> str:
    heading = (
        "{data}: {crop_size} px, batch {batch_size}, {threads} thread(s), packs at {pack_size} px.\n"
        "Median (least to most) of {rounds} rounds of {images_per_round} images, from {files} files."
    )
    rows = [
        ["loader", "images per CPU-second", "images per second", f"per CPU-second, over {results['peer']}"]
    ]
    for name, figures in results["loaders"].items():
        rows.append(
            [name, rate(figures["images_per_cpu_s"]), rate(figures["images_per_s"]), ratio(figures["ratio"])]
        )
    return "\n".join([heading.format(**results), table(rows), *results["notes"]])
