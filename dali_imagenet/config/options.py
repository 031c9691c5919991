"""Every setting, declared once. Flags, --help and YAML keys all come from here."""

from collections.abc import Mapping
from dataclasses import InitVar, dataclass, fields
from typing import Any

from dali_imagenet.config.checks import check_combinations
from dali_imagenet.config.declaration import Option, Scope, Trait, option
from dali_imagenet.config.recipe_files import with_recipe
from dali_imagenet.config.secrets import without_secrets
from dali_imagenet.losses import LOSSES
from dali_imagenet.optim.registry import SCHEDULES, OptimizerNames
from dali_imagenet.pipelines.augment.settings import ERASE_MODES, MAX_ERASED_BOXES, POLICIES, Augmentation
from dali_imagenet.utils import limits
from dali_imagenet.utils.preprocessing import CROP_AREA, CROP_ASPECT, CROP_MODES, INTERPOLATIONS
from dali_imagenet.utils.units import read_duration

SETTINGS, DATA, MODEL, IMAGES = "sets of settings", "data", "model", "preprocessing"
AUGMENTATION, TRAINING, OPTIMIZER, LEARNING_RATE = "augmentation", "training", "optimizer", "learning rate"
PRECISION, SPEED, GRADIENTS, RUN = "precision", "speed", "gradients between ranks", "the run"
RELIABILITY, HARDWARE, LEGACY = "saving and stopping", "hardware", "Horovod-style trainers"
OPEN_SET, FINE_TUNING = "open-set evaluation", "fine-tuning"
FEATURE_METHODS = ("scale", "rmds++")
OPEN_SET_METHODS = ("softmax", "threshold", "openmax", "max_logit", "energy", *FEATURE_METHODS)
MACHINE, COMMAND = Scope.MACHINE, Scope.COMMAND


class _FromKeywords(type):
    """Notes which settings were given, and fills in the recipe. `__init__` cannot tell them from defaults."""

    def __call__(cls, given: Mapping[str, Any] | None = None, **settings: Any) -> Any:
        for name in filter(settings.__contains__, OPTIONS):
            settings[name] = OPTIONS[name].convert(settings[name])
        if given is None:
            given = dict(settings)
        else:  # `dataclasses.replace` passes every field, and only those that it changes are newly given
            before = vars(cls(**given))
            given = {
                **given,
                **{name: value for name, value in settings.items() if value != before.get(name)},
            }
        return super().__call__(given=given, **with_recipe(settings))


@dataclass(frozen=True, kw_only=True)
class Config(metaclass=_FromKeywords):
    """The settings of a run, as keyword arguments. A bad value raises UserError.

    Each is the flag of `dali-imagenet train` with the same name. None stands for a default that depends on
    the model, the data or the machine.
    """

    recipe: str | None = option(
        None,
        SETTINGS,
        "published settings; `dali-imagenet recipes` lists them",
        metavar="NAME",
        traits=Trait.FIXED,
    )

    data: str | None = option(
        None,
        DATA,
        "a folder or URL with the dataset (default: a resumed run's, else $IMAGENET_DIR, else data/imagenet)",
        "-d",
        "--data-dir",
        scope=MACHINE,
        metavar="DIR",
        traits=Trait.ANY_MODALITY,
    )
    train_split: str = option(
        "train", DATA, "the training set's name, or its label file", metavar="NAME", traits=Trait.OF_DATASET
    )
    val: str = option(
        "val",
        DATA,
        "the validation set's name, or its label file; val also finds valid and validation",
        "-v",
        metavar="NAME",
        traits=Trait.ANY_MODALITY,
    )
    val_split: float | None = option(
        None,
        DATA,
        "validate on this fraction of each class, for a dataset with one split",
        above=0,
        below=1,
        traits=Trait.FIXED,
    )
    split_seed: int = option(
        0, DATA, "fixes which images --val-split holds out", at_least=0, at_most=2**63 - 1, traits=Trait.FIXED
    )
    group_by: str | None = option(
        None,
        DATA,
        "--val-split keeps the images of a patient, video or site on one side",
        metavar="COLUMN|folder",
        traits=Trait.FIXED,
    )
    labels_from: str | None = option(
        None,
        DATA,
        "which to follow where class folders and a label file disagree",
        choices=("folders", "file"),
        traits=Trait.OF_DATASET,
    )
    label_column: str | None = option(
        None,
        DATA,
        "the column that has the labels: its heading, or its number from 1",
        metavar="NAME|N",
        traits=Trait.OF_DATASET,
        takes_numbers=True,
    )
    multi_label: bool | None = option(
        None,
        DATA,
        "an image has any number of tags, not one class; by default the labels tell",
        traits=Trait.OF_DATASET,
    )
    uncertain_tags: str | None = option(
        None,
        DATA,
        "how to take a tag that the label file marks as uncertain, such as CheXpert's -1",
        choices=("present", "absent"),
        traits=Trait.OF_DATASET,
    )
    modality: str = option(
        "image",
        DATA,
        "what the data holds; --dataset ptb sets text, and --dataset an4 speech",
        choices=("image", "text", "speech"),
        traits=Trait.FIXED | Trait.OF_MODEL | Trait.ANY_MODALITY,
    )
    class_map: str | None = option(
        None, DATA, "class names, one a line, in label order", metavar="FILE", traits=Trait.PATH
    )
    text_encoding: str | None = option(
        None,
        DATA,
        "the encoding of label files and the class map, such as cp1251 (default: UTF-8 or UTF-16)",
        metavar="NAME",
        traits=Trait.ANY_MODALITY,
    )
    exif_rotate: bool | None = option(
        None,
        DATA,
        "turn photos upright, as their EXIF orientation says (default: except on ImageNet's classes)",
        traits=Trait.OF_DATASET,
    )
    pixel_range: tuple[float, float] | None = option(
        None,
        DATA,
        "the values of black and white in 16-bit and float images (default: the training set's range)",
        metavar=("LOW", "HIGH"),
        at_least=-limits.MAX_NUMBER,
        traits=Trait.EXPORTED,
    )
    transparency: str = option(
        "show",
        DATA,
        "show transparent images on a background, or drop their alpha channel",
        choices=("show", "drop"),
        traits=Trait.EXPORTED,
    )
    train_class_num: int | None = option(
        None,
        DATA,
        "the number of model outputs; of more classes, only the first N are used; 1 is a binary classifier",
        at_least=1,
        at_most=limits.MAX_CLASSES,
    )
    max_bad_files: str | None = option(
        None,
        DATA,
        "the most bad files in a split: a count, or a percentage such as 2%% (default: 1%%, and at least 10)",
        metavar="N",
        takes_numbers=True,
    )
    allow_missing_shards: bool = option(
        False, DATA, "use a split although some of its shards are missing", traits=Trait.OF_DATASET
    )
    index_cache: str | None = option(
        None, DATA, "where indexes are kept (default: ~/.cache/dali-imagenet)", scope=MACHINE, metavar="DIR"
    )
    stage_to: str | None = option(
        None,
        DATA,
        "copy, fetch or unpack the data here, once for each node",
        scope=MACHINE,
        metavar="DIR",
        traits=Trait.PATH,
    )

    arch: str = option(
        "old_resnet18",
        MODEL,
        "old_resnet18 to 152, resnet20 to 110, a torchvision classifier, timm:NAME, hf-hub:OWNER/NAME, "
        "local-dir:PATH or MODULE:FACTORY",
        "-a",
        metavar="NAME",
        traits=Trait.OF_MODEL | Trait.EXPORTED | Trait.CODE | Trait.ANY_MODALITY,
    )
    pretrained: bool = option(False, MODEL, "start from the model's published weights")
    weights: str | None = option(
        None,
        MODEL,
        "start from these weights, at epoch 0",
        "--pretrain",
        metavar="FILE",
        traits=Trait.PATH | Trait.ANY_MODALITY,
    )
    use_ema: bool | None = option(
        None,
        MODEL,
        "use the checkpoint's EMA weights (default: if they are the run's best)",
        scope=COMMAND,
        traits=Trait.ANY_MODALITY,
    )
    zero_init_residual: bool = option(False, MODEL, "initialize the last norm of each residual block to zero")
    linear_init_std: float | None = option(
        None, MODEL, "initialize linear layers with this standard deviation", above=0
    )
    blurpool: bool = option(
        False,
        MODEL,
        "blur the input of strided convolutions",
        traits=Trait.FIXED | Trait.OF_MODEL | Trait.EXPORTED,
    )
    sync_bn: bool = option(False, MODEL, "synchronize BatchNorm's statistics over all ranks")
    drop_path: float | None = option(
        None,
        MODEL,
        "stochastic depth: how often the last block is dropped (default: the model's)",
        at_least=0,
        below=1,
    )
    model_kwargs: tuple[str, ...] = option(
        (),
        MODEL,
        "more arguments for the model",
        metavar="K=V",
        traits=Trait.OF_MODEL | Trait.EXPORTED | Trait.ANY_MODALITY,
    )
    head_bias_prior: bool = option(False, MODEL, "for bce: start the head's bias at -log(classes)")
    grad_checkpointing: bool = option(False, MODEL, "save memory by computing activations again in backward")

    freeze: bool = option(False, FINE_TUNING, "train only the head; BatchNorm's statistics are frozen too")
    freeze_epochs: int = option(0, FINE_TUNING, "train only the head in the first N epochs", at_least=0)
    freeze_bn: bool = option(False, FINE_TUNING, "keep BatchNorm's statistics; its weights still learn")
    probe_head: bool = option(False, FINE_TUNING, "start the head from a linear probe of the frozen features")
    max_step_change: float | None = option(
        None,
        FINE_TUNING,
        "lower --lr until a trial step changes the logits by at most this fraction of their spread",
        above=0,
    )
    layer_decay: float | None = option(
        None,
        FINE_TUNING,
        "each layer's learning rate is this fraction of the next one's, as in timm",
        above=0,
        at_most=1,
        traits=Trait.FIXED,
    )
    head_lr_scale: float = option(
        1.0, FINE_TUNING, "a factor for the head's learning rate", above=0, traits=Trait.FIXED
    )
    class_balance: str = option(
        "none",
        FINE_TUNING,
        "draw each class equally often, or weight its loss by its rarity",
        choices=("none", "sample", "loss"),
    )
    best_metric: str | None = option(
        None,
        FINE_TUNING,
        "what ranks the epochs: top1, top5, balanced_top1, loss or your task's own (default: top1; with "
        "--class-balance, balanced_top1; for tags, map)",
        metavar="NAME",
        traits=Trait.FIXED | Trait.ANY_MODALITY,
    )
    early_stopping: int | None = option(
        None,
        FINE_TUNING,
        "end the run after N validations without a better --best-metric",
        at_least=1,
        traits=Trait.ANY_MODALITY,
    )

    published_preprocessing: bool = option(
        False, IMAGES, "train with the preprocessing of the weights, which an evaluation always has"
    )
    crop_size: int | None = option(
        None,
        IMAGES,
        "the input size in pixels (default: 224, or the model's)",
        at_least=1,
        at_most=limits.MAX_SIDE,
        traits=Trait.OF_VALIDATION | Trait.EXPORTED,
    )
    val_crop_size: int | None = option(
        None,
        IMAGES,
        "the input size in validation (default: --crop-size)",
        at_least=1,
        at_most=limits.MAX_SIDE,
        traits=Trait.OF_VALIDATION | Trait.EXPORTED,
    )
    val_size: int | None = option(
        None,
        IMAGES,
        "the shorter side before the centre crop (default: 256, in proportion to the crop)",
        at_least=1,
        at_most=4 * limits.MAX_SIDE,
        traits=Trait.OF_VALIDATION | Trait.EXPORTED,
    )
    crop_pct: float | None = option(
        None, IMAGES, "the crop's fraction of the shorter side, instead of --val-size", above=0, at_most=1
    )
    crop_mode: str | None = option(
        None,
        IMAGES,
        "what is resized to --val-size: the shorter side, both sides, the longer side, or for ImageNet-C, "
        "nothing; center-floor rounds the crop's offset as transformers does (default: center)",
        choices=CROP_MODES,
        traits=Trait.OF_VALIDATION | Trait.EXPORTED,
    )
    interpolation: str | None = option(
        None,
        IMAGES,
        "the resize filter (default: bilinear, or the model's)",
        choices=INTERPOLATIONS,
        traits=Trait.OF_VALIDATION | Trait.EXPORTED,
    )
    train_interpolation: str | None = option(
        None, IMAGES, "the filter in training (default: --interpolation)", choices=INTERPOLATIONS
    )
    mean: tuple[float, float, float] | None = option(
        None,
        IMAGES,
        "channel means, from 0 to 1 (default: the model's)",
        metavar=("R", "G", "B"),
        at_least=0,
        at_most=1,
        traits=Trait.OF_MODEL | Trait.EXPORTED,
    )
    std: tuple[float, float, float] | None = option(
        None,
        IMAGES,
        "channel standard deviations (default: the model's)",
        metavar=("R", "G", "B"),
        above=0,
        at_most=1,
        smallest=1e-6,
        traits=Trait.OF_MODEL | Trait.EXPORTED,
    )
    val_flip: bool = option(
        False,
        IMAGES,
        "validate on the mean logits of each image and its mirror image",
        traits=Trait.OF_VALIDATION | Trait.EXPORTED | Trait.OF_OUR_TASK,
    )

    crop_area: tuple[float, float] = option(
        CROP_AREA,
        AUGMENTATION,
        "the fraction of an image's area in a training crop",
        metavar=("MIN", "MAX"),
        above=0,
        at_most=1,
    )
    crop_aspect: tuple[float, float] = option(
        CROP_ASPECT,
        AUGMENTATION,
        "a training crop's aspect ratio, width / height",
        metavar=("MIN", "MAX"),
        above=0,
        at_most=1_000_000,
        smallest=1e-6,
    )
    crop_padding: int | None = option(
        None,
        AUGMENTATION,
        "pad the whole image by N px and crop at random, instead of the resized crop",
        at_least=0,
        at_most=limits.MAX_SIDE,
    )
    flip: bool = option(Augmentation.flip, AUGMENTATION, "flip training images horizontally at random")
    alternate_flips: bool = option(
        False, AUGMENTATION, "flip an image in every other epoch, and not at random"
    )
    auto_augment: str = option(
        Augmentation.auto_augment,
        AUGMENTATION,
        "timm's two kinds of RandAugment, torchvision's TrivialAugmentWide, or DeiT III's 3-Augment",
        choices=POLICIES,
    )
    randaugment_magnitude: float = option(
        Augmentation.randaugment_magnitude,
        AUGMENTATION,
        "RandAugment's magnitude, from 0 to 10",
        at_least=0,
        at_most=10,
    )
    randaugment_start: float | None = option(
        None,
        AUGMENTATION,
        "its first magnitude, from which it rises over the run (default: it is constant)",
        at_least=0,
        at_most=10,
    )
    randaugment_ops: int = option(
        Augmentation.randaugment_ops,
        AUGMENTATION,
        "RandAugment's operations for each image",
        at_least=1,
        at_most=limits.MAX_RANDAUGMENT_OPS,
    )
    randaugment_std: float = option(
        Augmentation.randaugment_std,
        AUGMENTATION,
        "the standard deviation of its magnitude",
        at_least=0,
        at_most=10,
    )
    randaugment_prob: float = option(
        Augmentation.randaugment_prob,
        AUGMENTATION,
        "the probability that an operation is applied",
        at_least=0,
        at_most=1,
    )
    color_jitter: float = option(
        Augmentation.color_jitter,
        AUGMENTATION,
        "the largest change of brightness, contrast and saturation",
        at_least=0,
        at_most=10,
    )
    random_erase: float = option(
        Augmentation.random_erase, AUGMENTATION, "the probability of random erasing", at_least=0, at_most=1
    )
    erase_mode: str = option(
        Augmentation.erase_mode,
        AUGMENTATION,
        "erase with the mean colour, or with noise",
        choices=ERASE_MODES,
    )
    erase_count: int = option(
        Augmentation.erase_count,
        AUGMENTATION,
        "boxes that share the erased area",
        at_least=1,
        at_most=MAX_ERASED_BOXES,
    )
    transform: str | None = option(
        None,
        AUGMENTATION,
        "your own augmentation, from each crop as a PIL image to an image",
        metavar="MODULE:NAME",
        traits=Trait.TRAINING_ONLY | Trait.CODE,
    )
    mixup: float = option(
        0.0, AUGMENTATION, "mixup's alpha", at_least=0, smallest=1e-30, traits=Trait.OF_OUR_TASK
    )
    cutmix: float = option(
        0.0,
        AUGMENTATION,
        "CutMix's alpha; with mixup, a batch gets either",
        at_least=0,
        smallest=1e-30,
        traits=Trait.OF_OUR_TASK,
    )
    repeats: int = option(
        Augmentation.repeats, AUGMENTATION, "differently augmented copies of an image in a batch", at_least=1
    )
    start_crop_size: int | None = option(
        None,
        AUGMENTATION,
        "progressive resizing: train at this size before --crop-size",
        at_least=1,
        at_most=limits.MAX_SIDE,
    )
    resize_span: tuple[float, float] = option(
        (0.71, 0.83),
        AUGMENTATION,
        "the fractions of the run between which the size grows",
        metavar=("FROM", "TO"),
        at_least=0,
        at_most=1,
    )
    early_crop_sizes: tuple[int, ...] = option(
        (),
        AUGMENTATION,
        "instead: train at these sizes and then at --crop-size, with the same compute for each",
        metavar="N",
        at_least=1,
        at_most=limits.MAX_SIDE,
    )

    epochs: int = option(
        100,
        TRAINING,
        "the total number of epochs",
        "--max-epochs",
        at_least=1,
        traits=Trait.PER_ATTEMPT | Trait.ANY_MODALITY,
    )
    start_epoch: int | None = option(
        None,
        TRAINING,
        "how many epochs count as finished (default: 0, or the checkpoint's)",
        scope=COMMAND,
        at_least=0,
        traits=Trait.PER_ATTEMPT | Trait.ANY_MODALITY,
    )
    batch_size: int = option(
        64,
        TRAINING,
        "the batch size of each rank",
        "-b",
        "--b",
        at_least=1,
        at_most=limits.MAX_BATCH,
        traits=Trait.ANY_MODALITY,
    )
    nsteps_update: int = option(
        1,
        TRAINING,
        "batches to accumulate for each optimizer step",
        at_least=1,
        at_most=limits.MAX_BATCH,
        traits=Trait.ANY_MODALITY,
    )
    sum_batches: bool = option(
        False,
        TRAINING,
        "add the accumulated batches' gradients, and do not average",
        traits=Trait.ANY_MODALITY,
    )
    global_batch_size: int | None = option(
        None,
        TRAINING,
        "images in a step, the same at any number of ranks; -b is then each rank's largest batch",
        at_least=1,
        at_most=limits.MAX_BATCH,
        traits=Trait.ANY_MODALITY,
    )
    loss: str = option(
        "cross-entropy",
        TRAINING,
        f"{', '.join(LOSSES)} or MODULE:LOSS",
        metavar="NAME",
        traits=Trait.TRAINING_ONLY | Trait.CODE | Trait.OF_OUR_TASK,
    )
    task: str | None = option(
        None,
        TRAINING,
        "your own objective: an object with step(model, batch)",
        metavar="MODULE:NAME",
        traits=Trait.TRAINING_ONLY | Trait.CODE,
    )
    label_smoothing: float = option(
        0.0,
        TRAINING,
        "the probability that is spread over all classes",
        at_least=0,
        below=1,
        traits=Trait.OF_OUR_TASK,
    )
    bce_threshold: float | None = option(
        None,
        TRAINING,
        "for bce: targets above this become 1, and the rest 0",
        at_least=0,
        below=1,
        traits=Trait.TRAINING_ONLY,
    )
    teacher: str | None = option(
        None,
        TRAINING,
        "distill this run, checkpoint or pretrained model",
        metavar="MODEL",
        traits=Trait.TRAINING_ONLY | Trait.PATH | Trait.OF_OUR_TASK,
    )
    distill_alpha: float = option(
        0.5,
        TRAINING,
        "the share of the loss that comes from the teacher",
        at_least=0,
        at_most=1,
        traits=Trait.TRAINING_ONLY,
    )
    distill_temperature: float = option(
        1.0, TRAINING, "divides both models' logits", at_least=0.01, at_most=1000, traits=Trait.TRAINING_ONLY
    )
    ema_decay: float = option(
        0.0,
        TRAINING,
        "keep an EMA of the weights, with this decay",
        at_least=0,
        below=1,
        traits=Trait.ANY_MODALITY,
    )
    ema_every: int = option(1, TRAINING, "steps between EMA updates", at_least=1, traits=Trait.ANY_MODALITY)
    ema_start: float | None = option(
        None,
        TRAINING,
        "the epoch at which the EMA begins to average (default: after the warm-up)",
        at_least=0,
        traits=Trait.ANY_MODALITY,
    )
    ema_reference: tuple[int, int] | None = option(
        None,
        TRAINING,
        "--ema-decay is for this global batch and length, and is rescaled as torchvision does",
        metavar=("BATCH", "EPOCHS"),
        at_least=1,
        traits=Trait.ANY_MODALITY,
    )
    seed: int = option(
        0,
        TRAINING,
        "fixes initial weights, order and crops",
        at_least=0,
        at_most=2**63 - 1,
        traits=Trait.ANY_MODALITY,
    )

    optimizer: str = option(
        "sgd",
        OPTIMIZER,
        "also timm:NAME or MODULE:FACTORY",
        choices=OptimizerNames(),
        traits=Trait.FIXED | Trait.CODE,
    )
    optimizer_kwargs: tuple[str, ...] = option(
        (), OPTIMIZER, "more arguments, such as eps=1e-6", metavar="K=V"
    )
    momentum: float = option(0.9, OPTIMIZER, "for sgd, sgdw, lars and muon", at_least=0, at_most=1)
    nesterov: bool = option(False, OPTIMIZER, "Nesterov momentum, for the same")
    betas: tuple[float, float] = option(
        (0.9, 0.999), OPTIMIZER, "for adamw and lamb", metavar=("B1", "B2"), at_least=0, below=1
    )
    weight_decay: float = option(
        1e-4, OPTIMIZER, "weight decay, on all parameters but those of --no-decay", "--wd", at_least=0
    )
    no_decay: str = option(
        "none",
        OPTIMIZER,
        "parameters without weight decay",
        choices=("none", "norms", "norms-and-biases"),
        bare="norms-and-biases",
        traits=Trait.FIXED,
    )
    clip_grad: float = option(0.0, OPTIMIZER, "clip gradients to this norm; 0 for no clipping", at_least=0)

    lr: float = option(
        0.1, LEARNING_RATE, "the peak learning rate, used as given", "--learning-rate", at_least=0
    )
    lr_batch_size: int | None = option(
        None, LEARNING_RATE, "scale --lr by the global batch size divided by N", at_least=1
    )
    lr_scaling: str = option(
        "linear",
        LEARNING_RATE,
        "how --lr-batch-size scales; timm is sqrt for Adam's and LAMB's kin",
        choices=("linear", "sqrt", "timm"),
    )
    schedule: str = option("step", LEARNING_RATE, "how the learning rate decays", choices=SCHEDULES)
    lr_step_size: int = option(30, LEARNING_RATE, "for step: epochs between drops", at_least=1)
    decay_epochs: float | None = option(
        None, LEARNING_RATE, "for step: the same, but it may be a fraction", at_least=0.01
    )
    lr_milestones: tuple[float, ...] = option(
        (),
        LEARNING_RATE,
        "for step: the epochs of the drops, instead of --lr-step-size",
        metavar="EPOCH",
        above=0,
    )
    lr_gamma: float = option(0.1, LEARNING_RATE, "the factor of each drop", above=0)
    min_lr: float = option(0.0, LEARNING_RATE, "the final learning rate, except of step", at_least=0)
    warmup_epochs: float = option(0.0, LEARNING_RATE, "epochs of linear warm-up to --lr", at_least=0)
    warmup_lr: float = option(0.0, LEARNING_RATE, "the learning rate at the start of warm-up", at_least=0)
    lr_update: str = option(
        "step", LEARNING_RATE, "how often the learning rate is updated", choices=("step", "epoch")
    )

    precision: str = option(
        "fp32",
        PRECISION,
        "fp16 is a half model with fp32 master weights; amp and bf16 use autocast",
        choices=("fp32", "fp16", "amp", "bf16", "auto"),
    )
    static_loss_scale: float | None = option(
        None,
        PRECISION,
        "a fixed loss scale for fp16 and amp (default: a dynamic one)",
        above=0,
        smallest=1e-30,
    )
    dynamic_loss_scale: bool = option(False, PRECISION, "use a dynamic scale even if a static one is given")
    half_batchnorm: bool = option(False, PRECISION, "for fp16: BatchNorm is half too, as in apex's O3")
    master_weights: bool = option(True, PRECISION, "for fp16: update fp32 copies, unlike apex's O3")

    fuse: str = option(
        "auto",
        SPEED,
        "train a ResNet through fused kernels, in half precision on a GPU; auto does if they are faster",
        choices=("auto", "on", "off"),
        bare="on",
    )
    gram_stages: tuple[int, ...] | None = option(
        None,
        SPEED,
        "the stages whose fused bottlenecks take the Gram route (default: by timing; with --fuse on, all)",
        metavar="STAGE",
        at_least=1,
    )
    compile: str = option(
        "auto",
        SPEED,
        "torch.compile the training step; auto does on a GPU if that saves more time than it takes; without "
        "--cuda-graph, the last two modes use Inductor's graphs",
        choices=("auto", "off", "default", "cudagraphs", "max-autotune"),
        bare="default",
    )
    cuda_graph: bool | None = option(
        None,
        SPEED,
        "replay the whole step as CUDA graphs, after a self-check (default: on a GPU, but not with your own "
        "model, loss or hooks)",
    )
    deterministic: bool = option(
        False, SPEED, "repeatable GPU results, without autotuning or TF32", traits=Trait.ANY_MODALITY
    )
    synthetic: bool = option(
        False, SPEED, "train on one fixed batch on the device, with no dataset", traits=Trait.TRAINING_ONLY
    )
    synthetic_steps: int | None = option(
        None,
        SPEED,
        "steps in a synthetic epoch (default: 100 on a GPU, 10 on a CPU)",
        at_least=1,
        at_most=limits.MAX_SYNTHETIC_IMAGES,
    )

    checkpoint: str | None = option(
        None,
        RUN,
        "the run's folder (default: checkpoints/imagenet/<arch>_<PRECISION>)",
        "-c",
        scope=MACHINE,
        metavar="DIR",
        traits=Trait.PATH | Trait.ANY_MODALITY,
    )
    resume: str | None = option(
        None,
        RUN,
        "a checkpoint, as given or in the run's folder; an epoch's snapshot N; latest; or auto, which "
        "starts a new run if there is none",
        scope=COMMAND,
        metavar="PATH",
        traits=Trait.PATH | Trait.PER_ATTEMPT | Trait.ANY_MODALITY,
    )
    evaluate: bool = option(
        False, RUN, "only score the validation set", "-e", scope=COMMAND, traits=Trait.ANY_MODALITY
    )
    predictions: str | None = option(
        None,
        RUN,
        "with --evaluate: write each image's prediction to this CSV",
        scope=COMMAND,
        metavar="FILE",
        traits=Trait.PATH,
    )
    restrict_classes: str = option(
        "auto",
        RUN,
        "in an evaluation, mask the logits to the set's classes; auto does for ImageNet-A and ImageNet-R",
        scope=COMMAND,
        choices=("auto", "on", "off"),
    )
    hooks: tuple[str, ...] = option(
        (),
        RUN,
        "your own hooks, by import path",
        metavar="MODULE:HOOK",
        traits=Trait.TRAINING_ONLY | Trait.ANY_MODALITY,
    )
    tensorboard: bool = option(
        False, RUN, "write events to tensorboard/ in the run's folder", traits=Trait.ANY_MODALITY
    )
    wandb: bool = option(
        False, RUN, "log to Weights & Biases, as its WANDB_ variables say", traits=Trait.ANY_MODALITY
    )
    mlflow: bool = option(
        False, RUN, "log to MLflow, as its MLFLOW_ variables say", traits=Trait.ANY_MODALITY
    )
    val_every: int = option(
        1, RUN, "validate every N epochs, and after the last", at_least=1, traits=Trait.ANY_MODALITY
    )
    print_freq: int = option(
        10, RUN, "steps between progress reports", "-p", at_least=1, traits=Trait.ANY_MODALITY
    )
    test: bool = option(
        False,
        RUN,
        "a smoke run: stop after one epoch",
        "-t",
        scope=COMMAND,
        traits=Trait.PER_ATTEMPT | Trait.ANY_MODALITY,
    )
    prof: bool = option(False, RUN, "10 iterations only; writes trace.json, and no other file", scope=COMMAND)
    prof_start: int = option(
        0, RUN, "steps before the trace; `--prof N` says the same", scope=COMMAND, at_least=0
    )

    openset: bool = option(False, OPEN_SET, "with --evaluate: treat other classes as unknown", scope=COMMAND)
    weibull_tail: int = option(
        20, OPEN_SET, "how many of each class's largest distances to fit", scope=COMMAND, at_least=1
    )
    weibull_alpha: int = option(3, OPEN_SET, "how many top logits OpenMax revises", scope=COMMAND, at_least=1)
    weibull_threshold: float = option(
        0.1, OPEN_SET, "a lower top probability means unknown", scope=COMMAND, at_least=0, at_most=1
    )
    weibull_distance: str = option(
        "euclidean",
        OPEN_SET,
        "both is cosine + euclidean / 200",
        "--distance",
        scope=COMMAND,
        choices=("euclidean", "cosine", "both"),
    )
    center_logits: bool = option(
        False, OPEN_SET, "subtract each image's mean logit in OpenMax (default: for BCE)", scope=COMMAND
    )

    checkpoint_every: int | None = option(None, RELIABILITY, "also save every N optimizer steps", at_least=1)
    checkpoint_interval: str = option(
        "10m", RELIABILITY, "save at least this often; 0 for never", metavar="TIME", takes_numbers=True
    )
    keep_checkpoints: int = option(0, RELIABILITY, "keep snapshots of the last N epochs", at_least=0)
    time_limit: str | None = option(
        None,
        RELIABILITY,
        "save and exit after this long: seconds, or such as 90m or 23:30:00",
        scope=COMMAND,
        metavar="TIME",
        takes_numbers=True,
        traits=Trait.PER_ATTEMPT,
    )
    timeout: str | None = option(
        None,
        RELIABILITY,
        "end the job if a step takes this long (default: 30m on several ranks)",
        scope=MACHINE,
        metavar="TIME",
        takes_numbers=True,
    )
    rank_logs: bool = option(False, RELIABILITY, "each rank writes logs/rank-N.log", scope=MACHINE)

    device: str = option(
        "auto",
        HARDWARE,
        "auto is the CPU only where there is no GPU",
        scope=MACHINE,
        choices=("auto", "cpu", "cuda"),
    )
    loader: str = option(
        "auto",
        HARDWARE,
        "auto is DALI where it is installed; torch is the faster on a CPU",
        scope=MACHINE,
        choices=("auto", "dali", "torch"),
    )
    workers: int | None = option(
        None,
        HARDWARE,
        "loader threads for each rank (default: by its share of the cores)",
        "-j",
        scope=MACHINE,
        at_least=0,
        at_most=limits.MAX_THREADS,
    )
    dali_cpu: bool = option(False, HARDWARE, "with a GPU, decode on the CPU, in either loader", scope=MACHINE)
    gpu_region_decode: bool = option(
        False, HARDWARE, "decode only each crop on the GPU; reported to crash on A100 and H100", scope=MACHINE
    )
    triton: bool = option(True, HARDWARE, "on a GPU, resize and augment with batched kernels", scope=MACHINE)
    numa_bind: bool = option(True, HARDWARE, "keep each rank on cores near its GPU", scope=MACHINE)
    local_rank: int | None = option(None, HARDWARE, "set by the launcher", scope=COMMAND, at_least=0)

    merge: str | None = option(
        None,
        GRADIENTS,
        "one all-reduce after backward, buckets during it, or buckets chosen by timing (default: delayed)",
        choices=("delayed", "overlapped", "adaptive"),
    )
    threshold: int | None = option(
        None, GRADIENTS, "overlap, in buckets of this many elements; 0 sends each layer alone", at_least=0
    )
    compressor: str | None = option(
        None,
        GRADIENTS,
        "how gradients are compressed (default: none, or topk with --density)",
        choices=("none", "fp16", "bf16", "powersgd", "topk"),
    )
    density: float | str = option(
        1.0,
        GRADIENTS,
        "the fraction of values that topk sends; auto chooses for each bucket",
        metavar="X|auto",
        words=("auto",),
        above=0,
        at_most=1,
    )
    density_warmup: float = option(0.0, GRADIENTS, "epochs in which the density falls from 0.25", at_least=0)
    momentum_correction: bool = option(
        False, GRADIENTS, "for topk: apply SGD's momentum before the selection", traits=Trait.FIXED
    )
    powersgd_rank: int = option(4, GRADIENTS, "the rank of PowerSGD's approximation", at_least=1)

    dataset: str = option(
        "imagenet",
        LEGACY,
        "other than imagenet, the same as --recipe",
        scope=COMMAND,
        choices=("imagenet", "cifar10", "mnist", "fashion-mnist", "ptb", "an4"),
    )
    num_steps: int = option(35, LEGACY, "for text: the words of each stream in a batch", at_least=1)
    nworkers: int | None = option(None, LEGACY, "check the number of ranks", scope=COMMAND, at_least=1)
    nwpernode: int | None = option(
        None, LEGACY, "check the number of ranks on each node", scope=COMMAND, at_least=1
    )

    given: InitVar[Mapping[str, Any] | None] = None  # no setting: the keywords that this was made from

    def __post_init__(self, given: Mapping[str, Any] | None) -> None:
        object.__setattr__(self, "given", given)
        for name, declared in OPTIONS.items():
            object.__setattr__(self, name, declared.convert(getattr(self, name)))
        check_combinations(self)

    @property
    def compressor_in_use(self) -> str:
        """--compressor, or the one that --density implies."""
        return self.compressor or ("none" if self.density == 1 else "topk")

    def seconds(self, name: str) -> float | None:
        """The duration setting `name`, such as "time_limit", in seconds."""
        text = getattr(self, name)
        return None if text is None else read_duration(text, OPTIONS[name].flag)

    def saved_settings(self) -> dict[str, Any]:
        """What a checkpoint and a tracker record, as plain values. Tokens are left out."""
        return {name: without_secrets(name, value) for name, value in self.whole_settings().items()}

    def whole_settings(self) -> dict[str, Any]:
        """What config.yaml records."""
        values = {
            name: getattr(self, name) for name, declared in OPTIONS.items() if declared.scope != COMMAND
        }
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


OPTIONS = {
    field.name: Option(field.name, field.type, field.default, **field.metadata) for field in fields(Config)
}


def settings_with(trait: Trait) -> list[str]:
    return [name for name, declared in OPTIONS.items() if trait in declared.traits]


# So that help(Config) describes every setting.
Config.__doc__ = f"{Config.__doc__}\n    Args:\n" + "".join(
    f"        {name}: {declared.help.replace('%%', '%')}\n" for name, declared in OPTIONS.items()
)
Config.__doc__ += "        given: Leave it out. It records which of the others were given.\n"
