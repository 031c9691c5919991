"""`dali-imagenet openset`."""

from collections.abc import Sequence

from dali_imagenet.cli import train
from dali_imagenet.config.flags import Parser
from dali_imagenet.config.options import OPEN_SET, OPTIONS

_SETTINGS_IN_HELP = (
    "data",
    "val",
    "resume",
    "arch",
    "weights",
    "train_class_num",
    "use_ema",
    "checkpoint",
    "batch_size",
    "predictions",
)


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "dali-imagenet openset",
        "Score how well a model rejects the validation classes that it was not trained on. This is "
        "`train --evaluate --openset`, and takes the other flags of `train` too, such as --nproc.",
    )
    open_set = [name for name, option in OPTIONS.items() if option.group == OPEN_SET and name != "openset"]
    parser.add_settings(*_SETTINGS_IN_HELP, *open_set)
    parser.parse_leaving_rest(argv)  # for --help; `train` parses the flags again
    return train.main(["--evaluate", "--openset", *argv])
