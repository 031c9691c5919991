"""Train or evaluate an ImageNet classifier. The same as `dali-imagenet train`."""

import sys

from dali_imagenet.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
