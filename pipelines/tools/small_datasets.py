"""CIFAR-10 and CIFAR-100, from the Python or the binary version."""

import io
import pickle
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dali_imagenet.pipelines.archives.small import SmallDataset, Split
from dali_imagenet.utils.errors import UserError, first_line

_NAME = re.compile(
    r"(data_batch_[1-5]|test_batch|train|test)(\.bin)?|batches\.meta(\.txt)?|meta|fine_label_names\.txt"
)
_PIXELS = 3 * 32 * 32


def is_cifar_file(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def read_cifar(files: dict[str, bytes]) -> SmallDataset:
    """CIFAR-100 gets its 100 fine labels."""
    is_ten = any(name.startswith(("data_batch", "test_batch")) for name in files)
    if is_ten and files.keys() & {"train", "train.bin"}:
        raise UserError("There are files of both CIFAR-10 and CIFAR-100. Name one archive.")
    batches = {"train": [f"data_batch_{n}" for n in range(1, 6)], "val": ["test_batch"]}
    batches = batches if is_ten else {"train": ["train"], "val": ["test"]}
    is_binary = any(name.endswith(".bin") for name in files)
    if is_binary:
        text = _content(files, "batches.meta.txt" if is_ten else "fine_label_names.txt")
        classes = text.decode(errors="replace").split()
    else:
        (classes,) = _unpickled(
            files, *(("batches.meta", "label_names") if is_ten else ("meta", "fine_label_names"))
        )
        classes = [name.decode() if isinstance(name, bytes) else str(name) for name in classes]

    splits = {}
    for split, names in batches.items():
        parts = [(_binary if is_binary else _pickled)(files, name, is_ten) for name in names]
        pixels, labels = (np.concatenate(column) for column in zip(*parts, strict=True))
        if not 0 <= labels.min() <= labels.max() < len(classes):
            raise UserError(f"{', '.join(names)}: a label lies outside the {len(classes)} classes.")
        splits[split] = Split(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), labels)
    return SmallDataset("CIFAR-10" if is_ten else "CIFAR-100", classes, splits)


def _binary(files: dict[str, bytes], name: str, is_ten: bool) -> tuple[NDArray, NDArray]:
    content, label_bytes = _content(files, f"{name}.bin"), 1 if is_ten else 2
    if not content or len(content) % (label_bytes + _PIXELS):
        raise UserError(f"{name}.bin is cut short or damaged. Download it again.")
    rows = np.frombuffer(content, np.uint8).reshape(-1, label_bytes + _PIXELS)
    return rows[:, label_bytes:], rows[:, label_bytes - 1]


def _pickled(files: dict[str, bytes], name: str, is_ten: bool) -> tuple[NDArray, NDArray]:
    pixels, labels = map(np.asarray, _unpickled(files, name, "data", "labels" if is_ten else "fine_labels"))
    if pixels.dtype != np.uint8 or not labels.size or pixels.shape != (labels.size, _PIXELS):
        raise UserError(f"{name} does not hold 32 px images with a label for each.")
    return pixels, labels


def _content(files: dict[str, bytes], name: str) -> bytes:
    if name not in files:
        raise UserError(f"The CIFAR file {name} is missing. Name the whole archive, or its folder.")
    return files[name]


def _unpickled(files: dict[str, bytes], name: str, *keys: str) -> list[Any]:
    content = _content(files, name)
    try:
        loaded = _ArraysOnly(io.BytesIO(content), encoding="latin1").load()
        table = {key.decode() if isinstance(key, bytes) else key: value for key, value in loaded.items()}
        return [table[key] for key in keys]
    except Exception as error:  # damaged bytes surface as almost any exception type
        raise UserError(f"{name} is not a CIFAR file: {first_line(error)}.") from None


class _ArraysOnly(pickle.Unpickler):
    """A pickle can run any code that it names."""

    def find_class(self, module: str, name: str) -> Any:
        array = np.zeros(1)
        allowed = {
            "ndarray": np.ndarray,
            "dtype": np.dtype,
            "_reconstruct": array.__reduce__()[0],
            "_frombuffer": array.__reduce_ex__(5)[0],
        }
        if module.partition(".")[0] == "numpy" and name in allowed:
            return allowed[name]
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: text.encode("latin1")
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and loading that could run code")
