"""A model as ONNX, checked against torch."""

import logging
import os
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from dali_imagenet.engine.task import scores
from dali_imagenet.utils.errors import UserError, first_line
from dali_imagenet.utils.files import replacing

PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_TOLERANCE = 1e-3  # of the largest logit


class _Scorer(nn.Module):
    def __init__(self, model: nn.Module, flip_average: bool) -> None:
        super().__init__()
        self.model, self._flip_average = model, flip_average

    def forward(self, images: Tensor) -> Tensor:
        return scores(self.model, images, self._flip_average)


def write_onnx(model: nn.Module, side: int, flip_average: bool, path: Path) -> float:
    """From normalised `images`, in a batch of any size, to `logits`. Returns onnxruntime's largest error."""
    # Before anything loads onnxruntime, or it reports to its makers.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    scorer = _Scorer(model, flip_average).eval()
    images = torch.randn(3, 3, side, side, generator=torch.Generator().manual_seed(0))
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                scorer,
                (images[:2],),
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UserError(
            f"torch cannot export this model to ONNX: {first_line(error.__cause__ or error)}"
        ) from error
    assert program is not None
    with replacing(path) as scratch:
        scratch.write_bytes(program.model_proto.SerializeToString())
        return max(_checked_error(scratch, scorer, batch) for batch in (images, images[:1]))


@torch.no_grad()
def _checked_error(path: Path, scorer: nn.Module, images: Tensor) -> float:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    expected = scorer(images).numpy()
    error = float(np.abs(session.run(None, {"images": images.numpy()})[0] - expected).max())
    if not error <= _TOLERANCE * max(np.abs(expected).max(), 1):
        raise UserError(f"The ONNX model's logits differ from torch's by {error:.3g}, so it was not written.")
    return error
