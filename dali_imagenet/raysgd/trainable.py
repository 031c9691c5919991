"""RaySGD's PyTorchTrainable: a PyTorchTrainer as a trial of Ray Tune."""

from pathlib import Path
from typing import Any

from dali_imagenet.raysgd.replica_group import reserved_placement
from dali_imagenet.raysgd.runner import Runner
from dali_imagenet.raysgd.trainer import PyTorchTrainer
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.plugins import require

require("ray", "PyTorchTrainable", "ray")

import ray  # noqa: E402
from ray import tune  # noqa: E402

_MODEL_FILE = "model.pth"


class PyTorchTrainable(tune.Trainable):
    """A trial whose config holds the arguments of `PyTorchTrainer`. An iteration trains and validates once.

    A subclass may override Tune's methods, or their names in Ray 0.8: `_setup`, `_train` and `_stop`.
    The trainer is `self._trainer`.
    """

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> Any:
        """One replica runs in the trial's own process, and several run on the bundles that follow it."""
        bundle = {"CPU": 1, "GPU": int(config.get("use_gpu", False))}
        replicas = config.get("num_replicas", 1)
        return tune.PlacementGroupFactory([bundle] if replicas == 1 else [{}, *[bundle] * replicas])

    def setup(self, config: dict[str, Any]) -> None:
        token = reserved_placement.set(
            ray.util.get_current_placement_group() if ray.is_initialized() else None
        )
        try:
            self._setup(config)
        finally:
            reserved_placement.reset(token)

    def step(self) -> dict[str, Any]:
        return self._train()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._trainer.save(Path(checkpoint_dir, _MODEL_FILE))

    def load_checkpoint(self, checkpoint: str) -> None:
        self._trainer.restore(Path(checkpoint, _MODEL_FILE))

    def cleanup(self) -> None:
        self._stop()

    def __init_subclass__(cls) -> None:
        if old := [name for name in ("_save", "_restore") if name in vars(cls)]:
            raise UserError(f"Tune no longer calls {old[0]}. Override save_checkpoint and load_checkpoint.")

    def _setup(self, config: dict[str, Any]) -> None:
        self._trainer = PyTorchTrainer(**config)

    def _train(self) -> dict[str, Any]:
        results = {**self._trainer.train(), **self._trainer.validate()}
        # Not `apply_all_workers`, which would also fetch the whole state.
        return results | self._trainer._replicas.call(Runner.stats)[0]

    def _stop(self) -> None:
        self._trainer.shutdown()
