"""ImageNet's classes and published label lists, from the files that timm ships."""

import json
import pkgutil
import re
from collections.abc import Collection, Sequence
from importlib import resources
from pathlib import Path


def imagenet_wordnet_ids() -> list[str]:
    """ImageNet-1k's classes, in the label order of every pretrained model."""
    return _timm_file("imagenet_synsets.txt").split()


def imagenet_words() -> list[str]:
    """The same classes in words, such as "tench, Tinca tinca"."""
    from timm.data import ImageNetInfo

    return list(ImageNetInfo("imagenet-1k").label_descriptions())


def are_in_imagenet(names: Collection[str]) -> bool:
    """Whether all are among ImageNet-1k's WordNet ids. Other names do not wait for timm to be imported."""
    are_ids = bool(names) and all(re.fullmatch(r"n\d{8}", name) for name in names)
    return are_ids and set(names) <= set(imagenet_wordnet_ids())


def imagenet_class_map() -> Path:
    """A file for --class-map."""
    return Path(str(resources.files("timm.data") / "_info" / "imagenet_synsets.txt"))


def is_torchvision_download(arch: str, file_name: str) -> bool:
    """Whether torchvision publishes ImageNet weights of `arch` in a file of this name."""
    from torchvision import models

    published = models.get_model_weights(arch) if arch in models.list_models(models) else ()
    return any(weights.url.endswith(f"/{file_name}") for weights in published)


def subset_wordnet_ids(subset: str) -> list[str]:
    """The 200 classes of ImageNet-A ("a") or ImageNet-R ("r")."""
    return _timm_file(f"imagenet_{subset}_synsets.txt").split()


def real_labels() -> list[list[int]]:
    """The ReaL labels of the 50,000 validation images, in the order of the numbers in their names."""
    return json.loads(_timm_file("imagenet_real_labels.json"))


def readable_names(classes: Sequence[str]) -> list[str]:
    """Translate ImageNet's WordNet ids to words, and keep all other names."""
    if not any(re.fullmatch(r"n\d{8}", name) for name in classes):
        return list(classes)
    from timm.data import ImageNetInfo

    words = ImageNetInfo("imagenet-1k").label_descriptions(as_dict=True)
    return [words.get(name, name).partition(",")[0] for name in classes]


def _timm_file(name: str) -> str:
    return (pkgutil.get_data("timm.data", f"_info/{name}") or b"").decode()
