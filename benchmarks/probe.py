"""The linear probe: its accuracy beside scikit-learn's, and its memory at ImageNet's size.

python benchmarks/probe.py peer PHOTOS... --models NAME... [--crop-size 96] [--val-split 0.6]
python benchmarks/probe.py memory [--images 1281167] [--width 2048] [--classes 1000] [--iterations 2]

`peer` gives both the same features. scikit-learn standardizes them, and chooses C by five folds. `memory`
writes generated features to a cache in the temporary folder, and does with them what `probe` does.
"""

import argparse
import resource
import tempfile
import time
import warnings
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch

from dali_imagenet.assembly.data import find_data
from dali_imagenet.assembly.trained_model import load_trained
from dali_imagenet.config.options import Config
from dali_imagenet.distributed.world import World
from dali_imagenet.evaluation.scorer import Scorer
from dali_imagenet.probing.features import FeatureCache, FeatureExtractor
from dali_imagenet.probing.linear import fit_probe
from dali_imagenet.probing.neighbours import knn_votes
from dali_imagenet.probing.rows import Features, join_blocks
from dali_imagenet.training.dataset import open_dataset

CPU = torch.device("cpu")


def top1(scores: torch.Tensor, features: Features) -> float:
    return 100 * (scores.argmax(1) == features.labels).float().mean().item()


def peer(args: argparse.Namespace, scratch: Path) -> None:
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    warnings.simplefilter("ignore", FutureWarning)
    lines = ["dataset, model, our top-1, scikit-learn's, our CPU seconds, scikit-learn's"]
    for photos in args.photos:
        data = find_data(Config(data=photos, val_split=args.val_split), scratch, World())
        dataset = open_dataset(data, None, None, None, World())
        for model in args.models:
            size = 14 * round(args.crop_size / 14) if "patch14" in model else args.crop_size
            flags = {"crop_size": size, "precision": "auto", "loader": "torch"}
            with ExitStack() as cleanup:
                scorer = Scorer(load_trained(model, flags, needs_head=False), scratch, World(), cleanup)
                extractor = FeatureExtractor(scorer)
                train, val = (extractor.features(index, model) for index in (dataset.train, dataset.val))
            start = time.process_time()
            ours = top1(fit_probe(train, dataset.num_classes, World(), CPU).linear.logits(val.values), val)
            middle = time.process_time()
            fitted = make_pipeline(StandardScaler(), LogisticRegressionCV(max_iter=1000))
            fitted.fit(train.values.float().numpy(), train.labels.numpy())
            theirs = 100 * fitted.score(val.values.float().numpy(), val.labels.numpy())
            seconds = f"{middle - start:.2f}, {time.process_time() - middle:.2f}"
            lines.append(f"{photos.name}, {model}, {ours:.1f}, {theirs:.1f}, {seconds}")
    print("\n".join(lines))


def memory(args: argparse.Namespace, scratch: Path) -> None:
    torch.manual_seed(0)
    torch.set_float32_matmul_precision("medium")  # twice as fast on some CPUs, as TF32 is on a GPU
    centres, labels = 0.2 * torch.randn(args.classes, args.width), np.arange(args.images) % args.classes

    def generated(own_labels: np.ndarray) -> torch.Tensor:
        return (centres[own_labels] + torch.randn(len(own_labels), args.width)).half()

    def report(text: str) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(f"{text}: {time.process_time():.0f} CPU seconds and a peak of {peak:.2f} GB so far", flush=True)

    cache = FeatureCache(scratch, np.arange(args.images, dtype=np.uint64))
    for ids in torch.arange(args.images).split(16384):
        cache.write((ids, generated(labels[ids.numpy()])))
    train = join_blocks(list(cache.read(np.arange(args.images))), labels, args.width)
    report(f"Read {len(train)} rows from the cache")
    val_labels = labels[: args.queries]
    val = Features(torch.arange(args.queries), torch.from_numpy(val_labels), generated(val_labels))
    probe = fit_probe(train, args.classes, World(), CPU, penalties=(1.0,), max_iterations=args.iterations)
    report(f"Linear top-1 {top1(probe.linear.logits(val.values), val):.1f}")
    report(f"k-NN top-1 {top1(knn_votes(train, val, args.classes, World(), CPU), val):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    beside = commands.add_parser("peer")
    beside.add_argument("photos", nargs="+", type=Path)
    beside.add_argument("--models", nargs="+", required=True)
    beside.add_argument("--crop-size", type=int, default=96)
    beside.add_argument("--val-split", type=float, default=0.6)
    beside.set_defaults(run=peer)
    large = commands.add_parser("memory")
    sizes = {"images": 1_281_167, "width": 2048, "classes": 1000, "iterations": 2, "queries": 250}
    for name, default in sizes.items():
        large.add_argument(f"--{name}", type=int, default=default)
    large.set_defaults(run=memory)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.run(args, Path(scratch))


if __name__ == "__main__":
    main()
