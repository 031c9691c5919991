"""Train or evaluate an ImageNet classifier. The same as `dali-imagenet train`."""

import sys

from dali_imagenet.cli import train
from dali_imagenet.cli.output import run_command

if __name__ == "__main__":
    sys.exit(run_command(train.main, sys.argv[1:]))
