"""How the feed gains from a second thread: its reading alone, and with DALI's hand-over.

python benchmarks/feed_threads.py DIR/train [BATCH [ROUNDS]]
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dali_imagenet.bench.baselines.loaders import LoaderSettings, feeding_alone
from dali_imagenet.bench.timer import Candidate, ratios, spread, time_interleaved
from dali_imagenet.cli.output import format_ratio, format_throughput
from dali_imagenet.pipelines.decode.batches import BatchReader
from dali_imagenet.pipelines.decode.regions import needed_regions
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sampler import Samples, TrainPlan, TrainShard, plan_batches
from dali_imagenet.pipelines.sources.packs import PackSettings
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.pipelines.tools.pack_writer import write_packs
from dali_imagenet.run_dir.tables import table

FILES, IMAGES, CROP = 192, 6144, 224


def reading_alone(index: DatasetIndex, settings: LoaderSettings) -> Candidate:
    """Planning, reading, checking and cutting, which both loaders share."""
    reader, pool = BatchReader(index, settings.threads), ThreadPoolExecutor(settings.threads)
    plan, shard = TrainPlan(index), TrainShard(len(index), settings.batch_size)

    def read(samples: Samples) -> int:
        regions = needed_regions(samples.boxes, CROP, "bilinear", confined=False) if index.is_cut else None
        return len(reader.read(samples.ids, regions).contents)

    return lambda: sum(pool.map(read, plan_batches(plan, 0, shard.batches())))


def main(split: str, batch: str = "256", rounds: str = "9") -> None:
    files = open_index(split).spread_sample(FILES)
    rows = [["source", "stage", "images/s, one thread", "two threads over one"]]
    with tempfile.TemporaryDirectory() as folder:
        write_packs({Path(folder, "pack"): files}, PackSettings(), 2)
        for source, index in {"folders": files, "lossless pack": open_index(Path(folder, "pack"))}.items():
            for stage, make in {"reading alone": reading_alone, "feeding alone": feeding_alone}.items():
                candidates = {
                    str(threads): make(index.spread_sample(IMAGES), LoaderSettings(int(batch), CROP, threads))
                    for threads in (1, 2)
                }
                measured = time_interleaved(candidates, int(rounds)).values()
                one, two = ([result.per_second for result in results] for results in measured)
                rows.append([source, stage, format_throughput(spread(one)), format_ratio(ratios(two, one))])
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
