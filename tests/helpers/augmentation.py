"""What the CPU and GPU tests of augmentation share."""

import numpy as np
from PIL import Image

from dali_imagenet.pipelines import Augmentation
from dali_imagenet.pipelines.augment.executor import AugmentExecutor
from dali_imagenet.pipelines.executor import OutputSpec

# With this mean and standard deviation, normalized values are uint8 pixel values.
AS_PIXELS = {"mean": (0, 0, 0), "std": (1 / 255,) * 3}


def smooth_image(side):
    coarse = np.random.default_rng(0).integers(30, 220, (16, 16, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BILINEAR)


def augmented(images, **settings):
    stage = AugmentExecutor(
        lambda output: None, OutputSpec(images.shape[-1], **AS_PIXELS), Augmentation(**settings), seed=0
    )
    return stage.apply(images, 0, np.arange(len(images)))
