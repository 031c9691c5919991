"""A Ray Tune search over the learning rate of creator_classifier.py, which stops poor trials early.

python examples/tune_learning_rate.py DIR [--epochs N] [--rates X ...]
"""

import argparse
from pathlib import Path

import ray
from creator_classifier import make_trainer
from ray import tune


def trial(config: dict) -> None:
    with make_trainer(config) as trainer:
        for _ in range(config["epochs"]):
            tune.report({**trainer.train(), **trainer.validate()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path, help="holds class folders in train/ and val/")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--rates", type=float, nargs="+", default=[0.001, 0.01, 0.1, 1.0])
    given = parser.parse_args()
    ray.init(include_dashboard=False)
    search = tune.Tuner(
        trial,
        param_space={
            "data": given.data.absolute(),
            "epochs": given.epochs,
            "lr": tune.grid_search(given.rates),
        },
        tune_config=tune.TuneConfig(
            metric="validation_loss", mode="min", scheduler=tune.schedulers.ASHAScheduler(grace_period=4)
        ),
        run_config=tune.RunConfig(storage_path=str(Path("tune").absolute()), verbose=0),
    )
    best = search.fit().get_best_result()
    print(f"The best rate is {best.config['lr']:g}, with a loss of {best.metrics['validation_loss']:.3f}.")
