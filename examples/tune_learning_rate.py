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
    args = parser.parse_args()
    ray.init(include_dashboard=False)
    search = tune.Tuner(
        trial,
        param_space={
            "data": args.data.absolute(),
            "epochs": args.epochs,
            "lr": tune.grid_search(args.rates),
        },
        tune_config=tune.TuneConfig(
            metric="validation_loss", mode="min", scheduler=tune.schedulers.ASHAScheduler(grace_period=4)
        ),
        run_config=tune.RunConfig(storage_path=str(Path("tune").absolute()), verbose=0),
    )
    best = search.fit().get_best_result()
    lr, loss = best.config["lr"], best.metrics["validation_loss"]
    print(f"The best learning rate is {lr:g}, with a loss of {loss:.3f}.")
