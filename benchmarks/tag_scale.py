"""The size of a million images' tags among 10,000 classes, and the time to read and divide them.

python benchmarks/tag_scale.py [IMAGES]

Each image has ten draws from a long-tailed distribution. There are no image files, so only the labels' own
work is measured. The peer is scikit-learn's MultiLabelBinarizer with sparse output, on the same text.
"""

import pickle
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
from sklearn.preprocessing import MultiLabelBinarizer

from dali_imagenet.pipelines.sources.label_columns import LabelColumn
from dali_imagenet.pipelines.sources.label_file import ImageList, labelled_images
from dali_imagenet.pipelines.sources.label_table import Table
from dali_imagenet.pipelines.sources.tag_rules import TagRules
from dali_imagenet.pipelines.splits import holdout

CLASSES, DRAWS = 10_000, 10


def main(count: int) -> None:
    weights = 1 / np.arange(1, CLASSES + 1)
    draws = np.random.default_rng(0).choice(CLASSES, (count, DRAWS), p=weights / weights.sum())
    cells = [";".join(f"tag{label}" for label in row) for row in draws.tolist()]
    paths = [f"{number:08}.jpg" for number in range(count)]
    table = Table(Path("train.csv"), ["image", "tags"], list(range(count)), [paths, cells], 0)

    started = time.process_time()
    images = ImageList(table, paths, is_of_split=True)
    index = labelled_images(images, LabelColumn("tags", cells), Path(), TagRules(multi_label=True))
    ours = time.process_time() - started
    started = time.process_time()
    matrix = MultiLabelBinarizer(sparse_output=True).fit_transform([cell.split(";") for cell in cells])
    theirs = time.process_time() - started
    tags, whole, peer = (len(pickle.dumps(value)) / 1e6 for value in (index.tags, index, matrix))
    print(f"Tags: {tags:.0f} MB, against scikit-learn's {peer:.0f} MB. The whole index: {whole:.0f} MB.")
    print(f"Reading: {ours:.1f} CPU s, against {theirs:.1f}.")

    started = time.process_time()
    with mock.patch.object(holdout, "near_duplicate_groups", return_value=np.arange(count)):
        is_held_out = holdout.choose_held_out(index, 0.2, 0, Path())
    seconds = time.process_time() - started
    sizes = index.class_counts()
    shares = index.subset(np.flatnonzero(is_held_out)).class_counts() / sizes
    print(
        f"--val-split 0.2: {seconds:.1f} CPU s. It holds out {is_held_out.mean():.3f} of the images, and "
        f"{shares.min():.3f} to {shares.max():.3f} of each tag."
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
