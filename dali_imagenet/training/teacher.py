"""Loading the model of --teacher, and matching its classes to the student's."""

import logging
import shlex

import torch

from dali_imagenet.assembly.trained_model import TrainedModel, load_trained
from dali_imagenet.config.options import Config
from dali_imagenet.distributed.world import World
from dali_imagenet.engine.distillation import Teacher
from dali_imagenet.models.imagenet import imagenet_wordnet_ids
from dali_imagenet.optim.curriculum import Curriculum
from dali_imagenet.training.dataset import Dataset
from dali_imagenet.utils import limits
from dali_imagenet.utils.errors import UserError, first_few
from dali_imagenet.utils.preprocessing import Preprocessing

log = logging.getLogger(__name__)


def load_teacher(
    config: Config, dataset: Dataset, student: Preprocessing, world: World, resumes: bool = False
) -> Teacher | None:
    """Call it on every rank. A run that `resumes` with this teacher goes on matching it as it began."""
    if config.teacher is None:
        return None
    with torch.random.fork_rng(devices=[]):
        # It sees the student's crops, so no resize of its own is a reason to refuse it.
        trained = load_trained(config.teacher, {"val_size": limits.MAX_SIDE}, world)
    if trained.thresholds:
        raise UserError(
            f"--teacher needs a model of one class for each image, and {config.teacher} gives tags."
        )
    log.info("Teacher: %s", trained.provenance)
    sizes = Curriculum.of(config, student.crop_size).sizes
    own_size = None if all(_takes(trained, size) for size in sizes) else trained.preprocessing.crop_size
    if own_size:
        log.info("The teacher takes only %d px, so the student's crops are resized for it.", own_size)
    return Teacher(
        trained.model,
        (student, trained.preprocessing),
        _columns(trained, dataset, may_guess=resumes or config.synthetic),
        own_size,
        config.distill_alpha,
        config.distill_temperature,
    )


def _columns(trained: TrainedModel, dataset: Dataset, may_guess: bool) -> list[int]:
    """The teacher's output for each of the student's."""
    classes, width, origin = dataset.classes, dataset.num_classes, trained.source.origin
    imagenet = imagenet_wordnet_ids() if trained.head.width == 1000 else []
    names = trained.head.names or []
    if not names and (may_guess or classes == imagenet):
        names = imagenet or trained.classes
    column_of = {name: column for column, name in enumerate(trained.classes if trained.head.names else names)}
    if len(classes) == width and set(classes) <= column_of.keys():
        return [column_of[name] for name in classes]
    are_numbers = classes == list(map(str, range(width)))
    if trained.head.width == width:
        # Numbers are labels, as in an evaluation. But trainers order the folders 2 and 10 in two ways.
        are_labels = are_numbers and not names and (dataset.val.is_numbered or width <= 10)
        if names[: len(classes)] == classes or are_labels or (are_numbers and names == imagenet != []):
            return list(range(width))
        if may_guess and (are_numbers or not trained.head.names):
            log.info("The teacher's outputs are taken in the order of the dataset's classes.")
            return list(range(width))
        if are_numbers and names:
            raise UserError(
                f"The dataset's classes are numbers, and those of the teacher, {origin}, have names. List "
                "the names in a file, in the order of the numbers, and give it to --class-map."
            )
    if not names and trained.head.width >= width:
        raise UserError(
            f"The teacher, {origin}, names no classes, so its outputs cannot be matched to the dataset's. "
            "List their names in classes.txt, in the order of the outputs. Then run `dali-imagenet export "
            f"{shlex.quote(origin)} --class-map classes.txt -o teacher.pth`, and give --teacher teacher.pth."
        )
    unknown = [name for name in classes if name not in column_of]
    raise UserError(
        f"The teacher's classes must agree with the student's, but {origin} has {trained.head.width} outputs "
        f"for its {width}" + (f", and none for {first_few(unknown)}." if unknown else ".")
    )


@torch.no_grad()
def _takes(trained: TrainedModel, size: int) -> bool:
    try:
        trained.model(torch.zeros(1, 3, size, size))
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True
