"""`data prepare` and `data import`."""

import gzip
import io
import os
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
from layouts import tar_bytes, write_tar
from scipy.io import savemat
from support import MakesAFolder, command, metrics, snapshot

from dali_imagenet.cli.main import main
from dali_imagenet.pipelines.decode.reader import ImageReader
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.pipelines.tools import ilsvrc

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
WORDNET_IDS = ["n02119789", "n01440764", "n02100735"]  # the devkit's order is not the alphabet's
TRUTH = [2, 3, 1, 2]
TRAINING = {f"{name}/{name}_{n}.JPEG": f"{name} {n}".encode() for name in WORDNET_IDS for n in range(3)}
VALIDATION = {f"ILSVRC2012_val_{n:08}.JPEG": f"image {n}".encode() for n in range(1, 5)}
PREPARED = {
    **{f"train/{path}": content for path, content in TRAINING.items()},
    **{
        f"val/{WORDNET_IDS[label - 1]}/{name}": VALIDATION[name]
        for name, label in zip(VALIDATION, TRUTH, strict=True)
    },
}


def data_command(*arguments):
    return main(["data", *map(str, arguments)])


def contents(folder):
    return {str(path.relative_to(folder)): content for path, content in snapshot(folder).items()}


def class_tar(name, *more):
    return tar_bytes(
        [*((Path(p).name, content) for p, content in TRAINING.items() if p.startswith(name)), *more]
    )


@pytest.fixture
def archives():
    write_tar(
        Path("src/ILSVRC2012_img_train.tar"), [(f"{name}.tar", class_tar(name)) for name in WORDNET_IDS]
    )
    write_tar(Path("src/ILSVRC2012_img_val.tar"), list(VALIDATION.items())[::-1])
    rows = [(number + 1, name, "words", 0) for number, name in enumerate(WORDNET_IDS)]
    fields = [(field, object) for field in ("ILSVRC2012_ID", "WNID", "words", "num_children")]
    savemat(meta := io.BytesIO(), {"synsets": np.array(rows, fields).reshape(-1, 1)})
    files = {
        "meta.mat": meta.getvalue(),
        "ILSVRC2012_validation_ground_truth.txt": "\n".join(map(str, TRUTH)).encode(),
    }
    devkit = [(f"ILSVRC2012_devkit_t12/data/{name}", content) for name, content in files.items()]
    Path("src/ILSVRC2012_devkit_t12.tar.gz").write_bytes(tar_bytes(devkit, "w:gz"))


def test_the_archives_become_class_folders(archives):
    for _ in range(2):
        assert data_command("prepare", "src", "out") == 0 and contents("out") == PREPARED


@pytest.mark.parametrize("files_written", [2, 8])
def test_interrupted_preparing_leaves_no_partial_split_and_continues(archives, monkeypatch, files_written):
    write, written = ilsvrc._write, []

    def stopping(folder, name, source, size):
        written.append(name)
        write(folder, name, source, size if len(written) <= files_written else size // 2)
        if len(written) > files_written:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ilsvrc, "_write", stopping)
        assert data_command("prepare", "src", "out") == 130
    assert not Path("out/train").exists() and Path("out/val").exists() == (files_written > 4)
    assert data_command("prepare", "src", "out") == 0 and contents("out") == PREPARED


@pytest.mark.parametrize("target", ["src", "out"])
def test_a_val_that_was_unpacked_flat_is_sorted(archives, target):
    for name in ("train", "val"):
        Path(f"src/ILSVRC2012_img_{name}.tar").unlink()
    Path("src/val").mkdir()
    for name, content in VALIDATION.items():
        Path("src/val", name).write_bytes(content)
    assert data_command("prepare", "src", target) == 0
    assert contents(f"{target}/val") == {
        path[4:]: content for path, content in PREPARED.items() if path[:3] == "val"
    }


def link(name, target, kind=tarfile.SYMTYPE):
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    return member


@pytest.mark.parametrize("place", ["train", "class", "val"])
@pytest.mark.parametrize("kind", ["dots", "backslashes", "absolute", "symlink", "hard link"])
def test_nothing_is_written_outside_the_target(archives, tmp_path, place, kind, capsys):
    name = "n00000001.tar" if place == "train" else "ILSVRC2012_val_00000001.JPEG"
    paths = {"dots": f"../../../{name}", "backslashes": f"..\\..\\{name}", "absolute": f"{tmp_path}/{name}"}
    links = {"symlink": tarfile.SYMTYPE, "hard link": tarfile.LNKTYPE}
    member = (paths[kind], class_tar("n")) if kind in paths else link(name, str(tmp_path), links[kind])
    members = [("n01440764.tar", class_tar("n01440764", member))] if place == "class" else [member]
    write_tar(Path(f"src/ILSVRC2012_img_{'val' if place == 'val' else 'train'}.tar"), members)
    before = snapshot(".")
    assert data_command("prepare", "src", "a/b/out") == 2 and "leads out" in capsys.readouterr().err
    assert {path: content for path, content in snapshot(".").items() if "out" not in path.parts} == before


def test_a_symlink_in_the_target_is_not_followed(archives, tmp_path):
    Path("elsewhere").mkdir()
    Path("out/.val.unfinished").mkdir(parents=True)
    Path("out/.val.unfinished/n01440764").symlink_to(tmp_path / "elsewhere")
    assert data_command("prepare", "src", "out") == 2 and not snapshot("elsewhere")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("img_train.tar", lambda content: content[:15000], "img_train.tar is cut short"),
        (
            "img_train.tar",
            lambda _: tar_bytes([("n01440764.tar", class_tar("n01440764")[:1500])]),
            "n01440764.tar in",
        ),
        (
            "img_val.tar",
            lambda _: tar_bytes(list(VALIDATION.items())[:3]),
            "holds 3 images, but the devkit labels 4",
        ),
        ("img_val.tar", lambda _: tar_bytes([("ILSVRC2012_test_00000001.JPEG", b"x")]), "no label for"),
        ("devkit_t12.tar.gz", lambda content: content[:200], "Download it again"),
        ("devkit_t12.tar.gz", None, "labels are in ILSVRC2012_devkit_t12.tar.gz"),
    ],
)
def test_wrong_archives_are_explained(archives, name, change, message, capsys):
    path = Path(f"src/ILSVRC2012_{name}")
    if change:
        path.write_bytes(change(path.read_bytes()))
    else:
        path.unlink()
    assert data_command("prepare", "src", "out") == 2 and message in capsys.readouterr().err
    assert not Path("out/train").exists()


def imported(split):
    index = open_index(f"pack/{split}")
    reader = ImageReader(index)
    assert index.is_raw
    return index.classes, np.stack([reader.pixels(i) for i in range(len(index))]), index.labels


@pytest.mark.slow
def test_fashion_mnist_as_debian_ships_it():
    if not FASHION_MNIST.is_dir():
        (pytest.fail if os.environ.get("REQUIRE_REAL_IMAGES") else pytest.skip)("needs dataset-fashion-mnist")
    assert data_command("import", FASHION_MNIST, "pack") == 0
    for split, prefix, count in (("train", "train", 6000), ("val", "t10k", 1000)):
        classes, images, labels = imported(split)
        assert (classes[0], classes[9]) == ("T-shirt/top", "Ankle boot") and np.bincount(labels).tolist() == [
            count
        ] * 10
        assert (
            images[..., 1].tobytes()
            == gzip.decompress((FASHION_MNIST / f"{prefix}-images-idx3-ubyte.gz").read_bytes())[16:]
        )
    flags = "-a tiny --crop-size 28 --val-size 28 --crop-area 1 1 -b 500 --test --loader torch"
    assert command("-d", "pack", "-c", "run", *flags.split()) == 0 and metrics("run")[0]["val_top1"] > 25


@pytest.fixture
def mnist():
    images = np.random.default_rng(0).integers(0, 256, (12, 5, 7), np.uint8)
    Path("src/raw").mkdir(parents=True)
    for prefix in ("train", "t10k"):
        Path(f"src/raw/{prefix}-images.idx3-ubyte").write_bytes(
            struct.pack(">4I", 0x803, 12, 5, 7) + images.tobytes()
        )
        labels = struct.pack(">2I", 0x801, 12) + bytes(range(12))
        Path(f"src/raw/{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return images


def test_idx_files_keep_their_pixels_and_labels(mnist):
    assert data_command("import", "src", "pack") == 0
    classes, images, labels = imported("val")
    assert classes == tuple(map(str, range(12))) and labels.tolist() == list(range(12))
    assert np.array_equal(images, np.stack([mnist] * 3, axis=3))


@pytest.mark.parametrize("name", ["t10k-images.idx3-ubyte", "t10k-labels-idx1-ubyte.gz"])
def test_an_idx_file_that_is_cut_anywhere_is_named(mnist, name, capsys):
    content = Path("src/raw", name).read_bytes()
    for length in range(0, len(content), 5):
        Path("src/raw", name).write_bytes(content[:length])
        assert data_command("import", "src", "pack") == 2 and name[:11] in capsys.readouterr().err
    assert not Path("pack").exists()


@pytest.mark.parametrize("version", ["python", "binary"])
@pytest.mark.parametrize("count", [10, 100])
def test_cifar_archives(version, count):
    random, names = np.random.default_rng(0), [f"class_{count - n}" for n in range(count)]
    batches = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"] if count == 10 else ["train", "test"]
    pixels, labels = (
        random.integers(0, 256, (len(batches), 4, 3072), np.uint8),
        random.integers(0, count, (len(batches), 4)),
    )
    fine = "fine_" if count == 100 else ""
    if version == "python":
        meta = pickle.dumps({f"{fine}label_names": names}, 2)
        files = {"batches.meta" if count == 10 else "meta": meta}
        files |= {
            b: pickle.dumps({b"data": p, f"{fine}labels".encode(): row.tolist()}, 2)
            for b, p, row in zip(batches, pixels, labels, strict=True)
        }
    else:
        files = {
            "batches.meta.txt" if count == 10 else "fine_label_names.txt": "\n".join(names).encode() + b"\n\n"
        }
        coarse = [[0] * 4] if count == 100 else []
        files |= {
            f"{b}.bin": np.column_stack([*coarse, row, p]).astype(np.uint8).tobytes()
            for b, p, row in zip(batches, pixels, labels, strict=True)
        }
    Path("cifar.tar.gz").write_bytes(
        tar_bytes([(f"cifar/{name}", content) for name, content in files.items()], "w:gz")
    )
    assert data_command("import", "cifar.tar.gz", "pack") == 0
    for split, part in (("train", slice(-1)), ("val", slice(-1, None))):
        classes, images, found = imported(split)
        assert list(classes) == names and np.array_equal(found, labels[part].ravel())
        assert np.array_equal(images.transpose(0, 3, 1, 2).ravel(), pixels[part].ravel())


def test_a_cifar_pickle_runs_no_code(capsys):
    write_tar(Path("cifar.tar"), [("meta", pickle.dumps(MakesAFolder())), ("train", b"")])
    assert data_command("import", "cifar.tar", "pack") == 2
    assert "could run code" in capsys.readouterr().err and not Path("made").exists()
