"""The validation labels in the ILSVRC2012 devkit."""

import io
import re
from pathlib import Path

from dali_imagenet.pipelines.archives.small import read_files
from dali_imagenet.utils.errors import UserError, first_line

WORDNET_ID = re.compile(r"n\d{8}")
_SYNSETS, _TRUTH = "meta.mat", "ILSVRC2012_validation_ground_truth.txt"


def validation_classes(devkit: Path) -> list[str]:
    """Each validation image's WordNet id, from number 1 on. The devkit numbers classes in its own way."""
    from scipy.io import loadmat

    files = read_files(devkit, (_SYNSETS, _TRUTH).__contains__)
    if missing := [name for name in (_SYNSETS, _TRUTH) if name not in files]:
        raise UserError(f"{devkit} has no {missing[0]}. It should be ILSVRC2012_devkit_t12.tar.gz.")
    try:
        synsets = loadmat(io.BytesIO(files[_SYNSETS]), squeeze_me=True)["synsets"].reshape(-1)
        wordnet_id = {int(synset[0]): str(synset[1]) for synset in synsets}
        classes = [wordnet_id[int(number)] for number in files[_TRUTH].split()]
    except Exception as error:  # damaged bytes surface as almost any exception type
        raise UserError(f"The devkit {devkit} is damaged ({first_line(error)}). Download it again.") from None
    if strange := [name for name in classes if not WORDNET_ID.fullmatch(name)]:
        raise UserError(f"The devkit {devkit} names the class {strange[0]!r}, which is no WordNet id.")
    return classes
