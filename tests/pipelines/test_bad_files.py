"""Unusual and broken image files, and I/O errors, during indexing and during a run."""

import errno
import io
import os
import random
import re
import resource
import shutil
import struct
import tempfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from layouts import webdataset_names, write_tar
from PIL import Image, ImageOps
from support import (
    after_each_step,
    command,
    concatenated,
    encoded,
    metrics,
    on_ranks,
    pillow_input,
    pixel_distance,
    run_ranks,
    saved,
    tiny_flags,
    write_split,
)

from dali_imagenet import Trainer, pipelines
from dali_imagenet.cli.main import main
from dali_imagenet.pipelines import train_loader, val_loader
from dali_imagenet.pipelines.decode import bulk_read, formats, reader
from dali_imagenet.pipelines.decode.formats import intact_jpeg_size, read_jpeg_header
from dali_imagenet.pipelines.sources import folders
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.utils import UserError, files

both_loaders = pytest.mark.parametrize("backend", ["dali", "torch"])


def photo(size=(32, 32)):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)).resize(size)


def as_a_viewer_shows(content):
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def odd_files():
    """By name: the content, and the RGB image that it stands for."""
    image, rotated = photo(), Image.Exif()
    rotated[0x0112] = 6
    contents = {
        "png.JPEG": encoded(image, "PNG"),
        "cmyk.jpg": encoded(image.convert("CMYK")),
        "grey.jpg": encoded(image.convert("L")),
        "rotated.jpg": encoded(image, exif=rotated),
        "trailer.jpg": encoded(image) + b"bytes after the end",
        "long header.jpg": encoded(image, icc_profile=bytes(90_000)),
        "rgba.png": encoded(Image.merge("RGBA", [*image.split(), image.convert("L")]), "PNG"),
        "la.png": encoded(image.convert("LA"), "PNG"),
        "palette.png": encoded(image.convert("P"), "PNG", transparency=bytes(range(255, -1, -1))),
        "bits.png": encoded(image.convert("1"), "PNG"),
        "a.webp": encoded(image, "WEBP"),
        "a.bmp": encoded(image, "BMP"),
        "a.tiff": encoded(image, "TIFF"),
        "moving.gif": encoded(image, "GIF", save_all=True, append_images=[image.rotate(90)]),
    }
    found = {name: (content, as_a_viewer_shows(content)) for name, content in contents.items()}
    deep = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    return found | {"16-bit.png": (encoded(deep, "PNG"), image.convert("L").convert("RGB"))}


@both_loaders
@pytest.mark.parametrize("layout", ["folders", "tar", "pack"])
def test_whatever_pillow_reads_is_read_as_rgb(backend, layout, monkeypatch):
    Path("split/a").mkdir(parents=True)
    odd = odd_files()
    for name, (content, _) in odd.items():
        Path("split/a", name).write_bytes(content)
    write_tar(
        Path("tar/0.tar"),
        [
            m
            for n, (name, (content, _)) in enumerate(odd.items())
            for m in ((f"{n}/{name}", content), (f"{n}/{name.partition('.')[0]}.cls", b"a"))
        ],
    )
    assert main(["data", "pack", "split", "pack"]) == 0
    Path("temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(Path("temporary").absolute()))
    source = "split" if layout == "folders" else layout
    loader = val_loader(source, 2, 32, 32, backend=backend)
    images, _, ids = concatenated(loader)
    assert len(ids) == len(odd) and not loader.bad_files
    for image, image_id in zip(images, ids, strict=True):
        name = loader.path(image_id).rpartition("/")[2]
        assert pixel_distance(image, pillow_input(odd[name][1])) < 0.5, name
    for _ in range(10):
        list(loader)
    assert len(list(Path("temporary").iterdir())) <= 20
    training = train_loader(source, 5, 16, backend=backend)
    assert len(set(concatenated(training.epoch(0))[2].tolist())) == len(odd) and not training.bad_files


def test_a_pack_holds_only_plain_files_at_its_cap():
    Path("split/a").mkdir(parents=True)
    for name, (content, _) in odd_files().items():
        Path("split/a", name).write_bytes(content)
    assert main(["data", "pack", "split", "pack", "--size", "32"]) == 0
    index = open_index("pack")
    contents = map(reader.ImageReader(index).read, range(len(index)))
    assert not index.needs_pillow.any() and not any(map(formats.needs_pillow, contents))


def test_jpeg_headers_are_read_as_pillow_reads_them():
    rng = random.Random(0)
    for _ in range(300):
        size, mode = (rng.randint(1, 300), rng.randint(1, 300)), rng.choice(["RGB", "L", "CMYK"])
        thumbnail = encoded(photo((5, 7)))  # a whole JPEG inside the header
        options = {"progressive": rng.random() < 0.3, "restart_marker_rows": rng.randint(0, 1)}
        content = encoded(photo(size).convert(mode), comment=thumbnail * rng.randint(0, 9), **options)
        assert intact_jpeg_size(content, content) == (None if mode == "CMYK" else size)
        cut = content[: rng.randrange(len(content))]
        assert intact_jpeg_size(cut, cut) is None


def test_a_damaged_header_gives_pillows_size_or_none():
    rng, content, agreed = random.Random(0), encoded(photo((40, 30))), 0
    for _ in range(3000):
        damaged = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(620)] = rng.choice([0, 0xFF, 0xC0, rng.randrange(256)])
        header = read_jpeg_header(bytes(damaged))
        try:
            with formats.opened(bytes(damaged)) as image:
                assert header is None or header.size == image.size
                agreed += header is not None
        except formats.UnreadableError as error:
            assert not isinstance(error.__context__, AssertionError), damaged
    assert agreed > 1000


BROKEN = {
    "empty.jpg": (b"", "empty"),
    "page.jpg": (b"<!DOCTYPE html><html>404</html>", "HTML"),
    "cut.jpg": (encoded(photo((99, 99)))[:-200], "truncated"),
    "cut.png": (encoded(photo((99, 99)), "PNG")[:-200], "truncated"),
    "noise.jpg": (b"\xff\xd8 nonsense \xff\xd9", "not an image"),
}


@both_loaders
def test_broken_files_are_left_out_counted_and_listed(data, backend, capsys):
    shutil.copytree(data, "set")
    for split in ("train", "val"):
        Path(f"set/{split}/red/link.jpg").symlink_to("nowhere")
        for name, (content, _) in BROKEN.items():
            Path(f"set/{split}/red/{name}").write_bytes(content)
    for _ in range(2):  # the second time from the cache
        assert command(*tiny_flags("set", "run", "--test", "--loader", backend)) == 0
        assert capsys.readouterr().err.count("Left out 6 bad file(s)") == 2
        rows = [line.split("\t") for line in Path("run/bad_files.txt").read_text().splitlines()]
        assert len(rows) == 12 and (metrics("run")[0]["train_samples"], metrics("run")[0]["val_samples"]) == (
            48,
            26,
        )
        assert all(BROKEN.get(path[4:], ("", "No such file"))[1] in reason for _, path, reason in rows)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_the_pixel_limit_is_applied_from_the_header(kind, monkeypatch):
    assert formats.MAX_PIXELS >= 200_000_000
    write_split(Path("split"), {"red": 1})
    content = bytearray(encoded(photo(), kind))
    if kind == "JPEG":
        struct.pack_into(">HH", content, read_jpeg_header(content).height_offset, 16000, 16000)
    else:
        struct.pack_into(">II", content, 16, 60000, 60000)
        struct.pack_into(">I", content, 29, zlib.crc32(content[12:29]))
    Path("split/red/huge.jpg").write_bytes(content)
    monkeypatch.setattr(Image.Image, "convert", None)
    ((path, reason),) = open_index("split").bad_files
    assert path == "red/huge.jpg" and "more than 250 megapixels" in reason


@pytest.mark.parametrize(
    ("images", "bad", "limit", "stops"),
    [
        *((20, 10, None, False), (20, 11, None, True), (1188, 12, None, False), (1187, 13, None, True)),
        *((20, 1, 0, True), (20, 11, "11", False), (19, 1, "5%", False), (18, 1, 0.05, True)),
    ],
)
def test_the_limit_on_bad_files(images, bad, limit, stops):
    Path("split/a").mkdir(parents=True)
    content = encoded(photo((8, 8)))
    for number in range(images + bad):
        Path(f"split/a/{number}.jpg").write_bytes(content if number >= bad else b"")
    if stops:
        with pytest.raises(UserError, match=f"{bad} of the {images + bad} files .* --max-bad-files"):
            val_loader("split", max_bad_files=limit)
    else:
        assert len(val_loader("split", max_bad_files=limit).bad_files) == bad


def damage(path, how):
    content = path.read_bytes()
    path.unlink()
    if how == "shrunk":
        photo((2, 2)).save(path)
    elif how == "grown":
        photo((640, 560)).save(path)
    elif how != "deleted":
        path.write_bytes({"emptied": b"", "garbled": b"\xff\xd8 nonsense", "cut": content[:640]}[how])


@both_loaders
@pytest.mark.parametrize("how", ["emptied", "garbled", "deleted", "shrunk", "grown", "cut"])
def test_a_training_image_that_fails_in_mid_run_is_named_and_replaced(data, backend, how, caplog):
    shutil.copytree(data / "train", "train")
    loader = train_loader("train", 2, 16, backend=backend)
    before = [concatenated(loader.epoch(epoch)) for epoch in range(2)]
    victims = [loader.path(i) for i in before[0][2][[0, 21, 47]]]
    for victim in victims:
        damage(Path("train", victim), how)
    for epoch, (expected, _, planned) in enumerate(before):
        images, labels, ids = concatenated(loader.epoch(epoch))
        is_kept = torch.tensor([loader.path(i) not in victims for i in planned])
        assert (
            torch.equal(ids == planned, is_kept) and pixel_distance(images[is_kept], expected[is_kept]) < 0.01
        )
        assert [loader.classes[label] for label in labels] == [loader.path(i).split("/")[0] for i in ids]
        assert (
            images.mean(dim=(2, 3)).argmax(dim=1).eq(2 - labels).float().mean() > 0.9
        )  # pixels and labels agree
    assert {path for path, _ in loader.bad_files} == set(victims) and all(
        caplog.text.count(v) == 1 for v in victims
    )


@both_loaders
@pytest.mark.parametrize("lost", [[0, 1], [2, 3, 4, 5], [8, 9], list(range(9))])
def test_validation_images_that_fail_in_mid_run_are_left_out(backend, lost):
    loader = val_loader(write_split(Path("val"), {"red": 10}), 2, 16, 18, backend=backend, max_bad_files=9)
    for number in lost:
        damage(Path(f"val/red/{number}.jpg"), "garbled")
    for _ in range(2):
        assert concatenated(loader)[2].tolist() == sorted(set(range(10)) - set(lost))


@both_loaders
@pytest.mark.parametrize("how", ["shrunk", "grown"])
def test_a_validation_image_of_another_size_is_not_scored_from_the_wrong_box(backend, how):
    loader = val_loader(write_split(Path("val"), {"red": 4}), 2, 16, 18, backend=backend)
    damage(Path("val/red/1.jpg"), how)
    assert concatenated(loader)[2].tolist() == [0, 2, 3] and "changed since" in loader.bad_files[0].reason


@both_loaders
def test_images_overwritten_behind_the_cached_index_are_read_anew(backend, monkeypatch):
    monkeypatch.setattr(folders, "_MAX_STAT_CALLS", 1)
    size = tuple(open_index(write_split(Path("val"), {"red": 4})).sizes[3].tolist())
    damage(Path("val/red/1.jpg"), "grown")
    Image.new("RGB", size, "white").save("val/red/3.jpg")
    loader = val_loader("val", 2, 16, 18, backend=backend, mean=[0] * 3, std=[1] * 3)
    images, _, ids = concatenated(loader)
    assert ids.tolist() == [0, 1, 2, 3] and images[3].min() > 0.99
    assert loader.index.sizes[1].tolist() == [640, 560]


@both_loaders
def test_a_tar_shard_that_is_cut_short_in_mid_run_stops_the_run(data, backend, capsys):
    webdataset_names(data, Path("set"))
    shard = next(path for path in sorted(Path("set").rglob("*.tar")) if "train" in str(path))
    with after_each_step(lambda *_: os.truncate(shard, 3000)):
        assert command(*tiny_flags("set", "run", "--loader", backend, "--max-bad-files", "100%")) == 2
    assert f"{shard} has been cut short" in capsys.readouterr().err
    assert not Path("run/bad_files.txt").exists()


def test_a_tar_shard_may_be_touched_in_mid_run(caplog):
    write_tar(Path("tar/0.tar"), [("0.jpg", encoded(photo())), ("0.cls", b"a")])
    images = reader.ImageReader(open_index("tar"))
    expected = images.read(0)
    os.utime("tar/0.tar", (0, 0))
    assert images.read(0) == images.read(0) == expected
    assert not caplog.text


@both_loaders
@pytest.mark.parametrize("change", ["swapped", "grown"])
def test_a_tar_shard_that_is_rewritten_in_mid_run_stops_the_loader(backend, change):
    def write(*colours):
        images = [encoded(Image.new("RGB", (32, 32), colour), "BMP") for colour in colours]
        samples = [[(f"{n}.bmp", image), (f"{n}.cls", b"%d" % n)] for n, image in enumerate(images)]
        write_tar(Path("tar/0.tar"), [member for sample in samples for member in sample])

    write("red", "blue")
    loader = val_loader("tar", 2, 16, 16, backend=backend, max_bad_files="100%")
    list(loader)
    write(*{"swapped": ["blue", "red"], "grown": ["red", "blue"] * 9}[change])
    with pytest.raises(UserError, match=r"0\.tar has changed since it was indexed"):
        list(loader)


def test_a_hybrid_pipe_names_an_image_that_changed_size():
    pipe = pipelines.HybridValPipe(4, 1, None, write_split(Path("val"), {"red": 4}), 16, 18)
    damage(Path("val/red/1.jpg"), "grown")
    with pytest.raises(UserError, match=r"red/1\.jpg: changed since it was indexed"):
        pipe.run()


def _load_with_few_descriptors(split, soft, hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    loader = train_loader(open_index(split).spread_sample(2048), 1024, 8, backend="dali")
    return [len(ids) for _, _, ids in loader.epoch(0)], loader.bad_files


@pytest.mark.slow
def test_a_batch_may_be_as_large_as_the_limit_on_open_files(data):
    (result,) = on_ranks(1, _load_with_few_descriptors, data / "train", 1024, 1024, join_group=False)
    assert result == ([1024, 1024], [])


@pytest.fixture
def _one_by_one(monkeypatch):
    """The compiled loop fails at every file, as it would at the faults that a test makes up in Python."""
    monkeypatch.setattr(bulk_read, "read_files", lambda root, names, name_spans, ids, first, *_: first)


@pytest.mark.usefixtures("_one_by_one")
@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENFILE, errno.ENOMEM])
@pytest.mark.parametrize("place", ["reading", "decoding", "indexing"])
def test_running_out_of_descriptors_or_memory_is_not_blamed_on_an_image(monkeypatch, number, place, backend):
    def exhausted(*_, **__):
        raise OSError(number, os.strerror(number))

    split = write_split(Path("split"), {"red": 2})
    photo().convert("CMYK").save(split / "red/cmyk.jpg")
    loader = None if place == "indexing" else val_loader(split, backend=backend)
    monkeypatch.setattr(files, "_RETRY_SECONDS", ())
    if place in ("reading", "indexing"):
        monkeypatch.setattr(reader, "_read_span", exhausted)
    else:
        monkeypatch.setattr(Image, "open", exhausted)
    with pytest.raises(UserError, match=os.strerror(number)) as caught:
        list(loader or val_loader(split, backend=backend))
    assert not (loader and loader.bad_files) and not re.search(
        "bad|Replace", str(caught.value).replace(str(Path.cwd()), "")
    )


@both_loaders
def test_a_split_that_vanishes_stops_the_loader(backend):
    loader = train_loader(write_split(Path("train"), {"red": 4}), 2, 16, backend=backend, max_bad_files=4)
    shutil.rmtree("train")
    with pytest.raises(UserError, match="no image that can be read"):
        list(loader.epoch(0))


def _train_and_lose_files(victims, *flags):
    train_epoch = Trainer.train_epoch

    def losing(trainer):
        if trainer.epoch == 1:
            for victim in victims:
                Path(victim).write_bytes(b"")
            trainer.world.barrier()
        return train_epoch(trainer)

    Trainer.train_epoch = losing
    return command(*flags)


@pytest.mark.slow
@both_loaders
@pytest.mark.parametrize(("limit", "status"), [(10, 0), (1, 2), (0, 2)])
def test_no_rank_hangs_when_files_fail(data, tmp_path, backend, limit, status):
    shutil.copytree(data, tmp_path / "set")
    victims = [tmp_path / "set" / name for name in ("train/red/3.jpg", "val/blue/0.jpg", "val/red/7.jpg")]
    flags = tiny_flags(
        tmp_path / "set", tmp_path / "run", "--loader", backend, "--epochs", 3, "--max-bad-files", limit
    )
    exits, results, errors = run_ranks(2, _train_and_lose_files, victims, *flags, join_group=False)
    assert max(code or result for code, result in zip(exits, results, strict=True)) == status, errors
    assert saved("run")["epoch"] == {10: 3, 1: 2, 0: 1}[limit]
    assert ("--max-bad-files allows" in "".join(errors)) == bool(status)
    if limit:
        assert [(r["train_samples"], r["val_samples"]) for r in metrics("run")[:2]] == [(48, 26), (48, 24)]
        assert len(Path("run/bad_files.txt").read_text().splitlines()) == 3 and "red/7.jpg" in errors[0]


def failing_io(monkeypatch, times):
    """Each image's first `times` reads fail as a network file system's do."""
    failures, real = {}, io.FileIO

    def open_file(path):
        failures[path] = failures.get(path, 0) + 1
        if failures[path] <= times:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return real(path)

    monkeypatch.setattr(files, "_RETRY_SECONDS", (0, 0, 0))
    monkeypatch.setattr(reader, "io", type("io", (), {"FileIO": staticmethod(open_file)}))
    return failures


@pytest.mark.usefixtures("_one_by_one")
def test_a_transient_error_is_retried_and_a_persistent_one_is_not_cached(monkeypatch):
    split = write_split(Path("split"), {"red": 4})
    failures = failing_io(monkeypatch, times=3)
    loader = val_loader(split, backend="torch")
    failures.clear()
    assert len(concatenated(loader)[2]) == 4 and not loader.bad_files

    write_split(split, {"blue": 2})
    failing_io(monkeypatch, times=0)[str(split.absolute() / "blue/0.jpg")] = -4
    assert open_index(split).bad_files == (("blue/0.jpg", os.strerror(errno.ESTALE)),)
    assert len(open_index(split)) == 6


@both_loaders
@pytest.mark.usefixtures("_one_by_one")
def test_a_transient_error_during_an_epoch_costs_no_image(data, backend, monkeypatch):
    loader = val_loader(data / "val", 4, 16, 18, backend=backend)
    expected = concatenated(loader)
    failures = failing_io(monkeypatch, times=2)
    assert all(map(torch.equal, concatenated(loader), expected))
    assert len(failures) == 26 and not loader.bad_files


@pytest.mark.usefixtures("_one_by_one")
def test_reads_that_come_in_parts_are_put_together(monkeypatch):
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda file, count, start: pread(file, min(count, 100), start))
    loader = val_loader(write_split(Path("split"), {"red": 4}), backend="torch")
    assert len(concatenated(loader)[2]) == 4 and not loader.bad_files
