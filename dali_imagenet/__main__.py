import sys

from dali_imagenet.cli.main import main

sys.exit(main())
