"""`load_model`: a trained model with its preprocessing, for the user's own program."""

import os
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from dali_imagenet.assembly.trained_model import load_trained
from dali_imagenet.engine.task import Logits, logits_of
from dali_imagenet.models.features import Backbone
from dali_imagenet.pipelines.decode.deep import read_deep
from dali_imagenet.pipelines.decode.formats import Pixels, as_rgb, deep_as_rgb, orientation_of
from dali_imagenet.pipelines.decode.orientation import turned
from dali_imagenet.pipelines.decode.value_range import range_of_image
from dali_imagenet.pipelines.index import UNSCALED, DatasetIndex, PixelRange, PixelRules
from dali_imagenet.pipelines.sampler import ValPlan
from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import PathLike
from dali_imagenet.utils.preprocessing import Preprocessing

_FORMATS_WITH_DEEP_COLOUR = ("PNG", "TIFF", "JPEG2000", "PPM")


@dataclass(frozen=True)
class ValTransform:
    """Turns a PIL image into a normalized 3 x H x W tensor, as validation does."""

    preprocessing: Preprocessing
    crop: int
    rules: PixelRules

    def __call__(self, image: Image.Image) -> Tensor:
        chosen = self.preprocessing
        image = Image.fromarray(self._pixels(image))
        index = DatasetIndex.of(Path(), [""], [""], np.array([image.size]), [0])
        plan, first = ValPlan(index, self.crop, chosen.val_size, chosen.crop_mode), np.zeros(1, np.int64)
        resampling = Image.Resampling[chosen.interpolation.upper()]
        if chosen.crop_mode == "unscaled":
            left, top, side, _ = plan.samples(0, first).boxes[0].tolist()
            cropped = image.resize((self.crop, self.crop), resampling, (left, top, left + side, top + side))
        else:
            size, (left, top) = (values[0].astype(int).tolist() for values in plan.placement(first))
            cropped = Image.new(
                "RGB", (self.crop, self.crop), tuple(round(255 * value) for value in chosen.mean)
            )
            cropped.paste(image.resize(size, resampling), (-left, -top))
        pixels = torch.tensor(np.asarray(cropped)) / 255
        return ((pixels - torch.tensor(chosen.mean)) / torch.tensor(chosen.std)).permute(2, 0, 1).contiguous()

    def _pixels(self, image: Image.Image) -> Pixels:
        rules = self.rules
        deep = None if rules.pixel_range == UNSCALED else read_deep(image, _file_content(image))
        if deep is None:
            pixels = as_rgb(image, rules)
        else:
            pixels = deep_as_rgb(
                deep, replace(rules, pixel_range=rules.pixel_range or _full_range(deep.values))
            )
        return turned(pixels, orientation_of(image)) if rules.exif_rotate else pixels


def _file_content(image: Image.Image) -> bytes | None:
    """The file behind an image that may have deep colour, of which Pillow holds only 8 bits."""
    if image.format not in _FORMATS_WITH_DEEP_COLOUR:
        return None
    if (file := getattr(image, "fp", None)) and not getattr(file, "closed", False):
        place = file.tell()
        file.seek(0)
        content = file.read()
        file.seek(place)
        return content
    path = Path(os.fsdecode(getattr(image, "filename", "")))  # Pillow closes the file once it has loaded it
    return path.read_bytes() if path.is_file() else None


def _full_range(values: np.ndarray) -> PixelRange:
    """For weights that have no range. One image cannot tell its dataset's, so it must suit the usual one."""
    white = 1.0 if values.dtype.kind == "f" else 65535.0
    low, high = range_of_image(values)
    if low < 0 or high > white or 0 < high < white / 4:
        raise UserError(
            f"This image has values from {low:g} to {high:g}, and the weights do not say which is white. "
            "State the range of all your images, such as load_model(..., pixel_range=(0, 4095)) for 12 bits."
        )
    return 0.0, white


@dataclass(frozen=True)
class LoadedModel:
    """What `load_model` returns.

    Args:
        model: In eval mode, in fp32 and on the CPU. It maps a batch of images to their logits. A
            backbone that has no classifier maps them to its features.
        transform: Maps a PIL image to a tensor, which is one image of such a batch.
        classes: The name of each logit. A backbone has none.
        thresholds: For a model that gives an image several labels, the probability above which each class
            is one of its tags. None for any other model.
    """

    model: nn.Module
    transform: ValTransform
    classes: list[str]
    thresholds: list[float] | None = None

    @torch.no_grad()
    def probabilities(self, images: Tensor) -> Tensor:
        """Return each image's probability for each class, in float64. Those of tags do not add up to 1.

        Args:
            images: A batch of what `transform` returns, on the model's device.
        """
        if not self.classes:
            raise UserError("A backbone has no classes, and so no probabilities. `model` gives its features.")
        logits = logits_of(self.model(images)).double()
        return logits.sigmoid() if self.thresholds else logits.softmax(1)

    def tags(self, images: Tensor) -> list[list[str]]:
        """Return, for each image, the classes whose probability is above their threshold.

        Args:
            images: A batch of what `transform` returns, on the model's device.
        """
        if self.thresholds is None:
            raise UserError("This model gives an image one class, and no tags. Use `probabilities`.")
        is_given = self.probabilities(images).cpu().numpy() > self.thresholds
        return [list(compress(self.classes, row)) for row in is_given]


def load_model(
    path_or_name: PathLike,
    *,
    arch: str | None = None,
    class_map: PathLike | None = None,
    use_ema: bool | None = None,
    crop_size: int | None = None,
    val_size: int | None = None,
    mean: tuple[float, float, float] | None = None,
    std: tuple[float, float, float] | None = None,
    exif_rotate: bool = True,
    pixel_range: tuple[float, float] | None = None,
) -> LoadedModel:
    """Load a model with its preprocessing and classes, so that it answers as `dali-imagenet predict` does.

    Args:
        path_or_name: A run's folder (its best weights), a checkpoint, exported weights, a model's folder, or
            a pretrained model's name, such as "timm:resnet50.a1_in1k" or "hf-hub:microsoft/resnet-50".
        arch: The model, for weights that do not name theirs, or that name code to import.
        class_map: A file with the class names, for weights that have none.
        use_ema: Take the checkpoint's EMA weights. By default they are taken if they are the run's best.
        crop_size: The side of the centre crop; by default the weights' own.
        val_size: The shorter side before that crop; by default the weights' own.
        mean: The channel means, from 0 to 1; by default the weights' own.
        std: The channel standard deviations; by default the weights' own.
        exif_rotate: The transform turns photos upright, as their EXIF orientation says.
        pixel_range: The values of black and white in 16-bit and float images; by default the weights' own.

    Returns:
        An object with `model`, `transform`, `classes` and `thresholds`.

    Raises:
        UserError: There is no such model, or its weights do not fit.
    """
    given = {
        "arch": arch,
        "class_map": class_map and os.fspath(class_map),
        "use_ema": use_ema,
        "crop_size": crop_size,
        "val_size": val_size,
        "mean": mean,
        "std": std,
    }
    flags = {name: value for name, value in given.items() if value is not None}
    trained = load_trained(os.fspath(path_or_name), flags, needs_head=False)
    trained.head.explain_numbers()
    config, model = trained.config, trained.model
    crop = trained.input_size
    with torch.no_grad():
        gives_logits = isinstance(model(torch.zeros(1, 3, crop, crop)), Tensor)
    if trained.head.width == 0:
        model = Backbone(model, trained.feature_reader()).eval()
    elif config.val_flip or not gives_logits:
        model = Logits(model, config.val_flip).eval()
    rules = PixelRules(exif_rotate, pixel_range or config.pixel_range, config.transparency)
    transform = ValTransform(trained.preprocessing, crop, rules)
    return LoadedModel(model, transform, trained.classes, trained.thresholds)
