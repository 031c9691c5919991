"""How well `data audit` and cleanlab rank planted wrong labels, from the same features.

python benchmarks/audit_noise.py CLASS_FOLDERS... (it needs `pip install cleanlab`)

A share of the labels is changed: to any other class, or always to the next class. The score is the average
precision of the ranking, as the mean of three seeds. cleanlab gets two columns:

- "Datalab" is its own way from features, a k-NN classifier.
- "best" is its label quality score on scikit-learn's out-of-fold logistic regression. Of two scores and four
  regressions, it is the one that did best on that dataset and noise, which a user could not know.
"""

import sys
import tempfile
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from cleanlab import Datalab
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.preprocessing import normalize

from dali_imagenet.assembly.trained_model import load_trained
from dali_imagenet.audit.suspicion import judge
from dali_imagenet.distributed.world import World
from dali_imagenet.evaluation.scorer import Scorer
from dali_imagenet.pipelines.splits.near_duplicates import near_duplicate_groups
from dali_imagenet.pipelines.splits.open import IndexOptions, open_split
from dali_imagenet.probing.features import FeatureExtractor
from dali_imagenet.probing.rows import Features

MODEL, SEEDS = "timm:resnet18.a1_in1k", 3
NOISES = [("any", 0.05), ("any", 0.2), ("next", 0.1)]


def features_and_groups(folder: Path) -> tuple[Features, np.ndarray]:
    options = IndexOptions()
    index = open_split(folder.absolute(), options)
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        scorer = Scorer(load_trained(MODEL, {"precision": "auto"}), scratch, World(), cleanup)
        return FeatureExtractor(scorer).features(index, folder.name), near_duplicate_groups(
            index, options.cache
        )


def cleanlabs_scores(values: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    """Label qualities, in which low is suspect."""
    lab = Datalab({"label": labels}, label_name="label", verbosity=0)
    lab.find_issues(features=values, issue_types={"label": {}})
    scores = {"Datalab": lab.get_issues("label")["label_score"].to_numpy()}
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    unit = normalize(values)
    for name, (rows, strength) in {
        "raw": (values, 1),
        "1": (unit, 1),
        "3": (unit, 3),
        "10": (unit, 10),
    }.items():
        regression = LogisticRegression(C=strength)
        probabilities = cross_val_predict(regression, rows, labels, cv=folds, method="predict_proba")
        for method in ("self_confidence", "normalized_margin"):
            scores[f"{name} {method}"] = get_label_quality_scores(labels, probabilities, method=method)
    return scores


def trial(features: Features, groups: np.ndarray, kind: str, share: float, seed: int) -> dict[str, float]:
    random, truth = np.random.default_rng(seed), features.labels.numpy()
    classes, is_changed = truth.max().item() + 1, random.random(len(truth)) < share
    labels = (
        truth + is_changed * (random.integers(1, classes, len(truth)) if kind == "any" else 1)
    ) % classes
    noisy = replace(features, labels=torch.from_numpy(labels), values=features.values.clone())
    ours = judge(noisy, classes, groups, torch.device("cpu"))
    theirs = cleanlabs_scores(features.values.float().numpy(), labels)
    return {
        "ours": average_precision_score(is_changed, ours.suspicion),
        "found": ours.is_wrong[is_changed].mean(),
        "right": is_changed[ours.is_wrong].mean(),
        **{name: average_precision_score(is_changed, -quality) for name, quality in theirs.items()},
    }


def main(folders: list[Path]) -> None:
    warnings.simplefilter("ignore")  # scikit-learn's default regression stops before it converges
    for folder in folders:
        features, groups = features_and_groups(folder)
        for kind, share in NOISES:
            trials = [trial(features, groups, kind, share, seed) for seed in range(SEEDS)]
            means = {name: np.mean([own[name] for own in trials]) for name in trials[0]}
            ours, found, right, datalab = map(means.pop, ("ours", "found", "right", "Datalab"))
            print(
                f"{folder.name}, {share:.0%} to {kind}: ours {ours:.3f}, Datalab {datalab:.3f}, "
                f"best {max(means.values()):.3f}. "
                f"Our list has {found:.0%} of them, and they are {right:.0%} of it.",
                flush=True,
            )


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
