"""Cutting a region out of a JPEG: the pixels are Pillow's, in the cutter and through both loaders."""

import io
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import simplejpeg
import torch
from PIL import Image
from support import concatenated, data_command, encoded

from dali_imagenet.pipelines import train_loader, val_loader
from dali_imagenet.pipelines.decode import cutter
from dali_imagenet.pipelines.decode.formats import decode_jpeg
from dali_imagenet.pipelines.decode.regions import CHROMA_MARGIN
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.utils.preprocessing import PIXEL_MEAN, PIXEL_STD

NO_TABLE = np.empty(0, np.uint8)


def photograph(random, width, height):
    """Patches of strong colour with grain, so that a wrong neighbour in chroma upsampling shows."""
    coarse = random.integers(0, 256, (height // 5 + 1, width // 5 + 1, 3), np.uint8)
    pixels = np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST), int)
    return Image.fromarray((pixels + random.integers(-20, 20, pixels.shape)).clip(0, 255).astype(np.uint8))


def with_sampling(image, quality, sampling):
    return simplejpeg.encode_jpeg(np.array(image), quality, colorsubsampling=sampling)


ENCODERS = {
    **{name: partial(with_sampling, sampling=name) for name in ("444", "422", "420", "440", "411")},
    "grey": lambda image, quality: encoded(image.convert("L"), quality=quality),
    "own Huffman tables": partial(encoded, optimize=True),
    "own tables, 444": partial(encoded, optimize=True, subsampling=0),
    "restarts": partial(encoded, restart_marker_rows=2),
    "RGB": partial(encoded, keep_rgb=True),
    "metadata": partial(encoded, comment=b"\xff\xda\xff\xd9", icc_profile=b"\xff" * 999),
}


def array(content):
    return np.frombuffer(bytearray(content), np.uint8)


def pillow_pixels(content):
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def cuts_exactly(content, table, random):
    """Whether a random box was cut. If so, it must have the whole image's pixels."""
    whole, jpeg = pillow_pixels(content), array(content)
    (top, bottom), (left, right) = (
        sorted(random.choice(side + 1, 2, replace=False).tolist()) for side in whole.shape[:2]
    )
    length, x, y, *size = cutter.cut(
        jpeg, table, whole.shape[1::-1], (left, top, right, bottom), CHROMA_MARGIN
    )
    if not length:
        assert jpeg.tobytes() == content
        return False
    for part in (pillow_pixels(jpeg[:length]), decode_jpeg(jpeg.data, size, 1)):
        assert part.shape[1::-1] == tuple(size)
        assert np.array_equal(part[top - y : bottom - y, left - x : right - x], whole[top:bottom, left:right])
    return True


@pytest.mark.parametrize("kind", ENCODERS)
def test_a_cut_has_the_pixels_of_the_whole_image(kind):
    random, results = np.random.default_rng(0), []
    for _ in range(40):
        image = photograph(random, *random.integers(1, random.choice([12, 150]), 2).tolist())
        content = ENCODERS[kind](image, quality=int(random.choice([10, 75, 95, 100])))
        tables = [cutter.seek_table(array(content), budget) for budget in (500, 10**6)]
        assert 0 < len(tables[0]) <= 500
        results += [cuts_exactly(content, table, random) for table in (*tables, NO_TABLE) * 3]
    assert np.mean(results) > 0.3  # the others' cuts would be longer than their files


def test_real_photographs_are_cut_exactly_and_pack_to_less_than_a_tenth_more(real_images):
    folder, random = real_images / "sample200/val", np.random.default_rng(0)
    files = [path.read_bytes() for path in sorted(folder.glob("*/*"))]
    assert sum(cuts_exactly(file, cutter.seek_table(array(file), 4000), random) for file in files) > 190
    assert data_command("pack", folder, "pack") == 0
    assert 1.04 < sum(path.stat().st_size for path in Path("pack").iterdir()) / sum(map(len, files)) < 1.1


def test_other_files_are_refused_and_left_unchanged():
    image = photograph(np.random.default_rng(0), 90, 70)
    ordinary = encoded(image)
    others = [encoded(image, progressive=True), encoded(image.convert("CMYK")), encoded(image, "PNG")]
    others += [
        encoded(image, restart_marker_blocks=5),
        *(ordinary[:n] for n in range(0, len(ordinary) - 9, 7)),
    ]
    for content in others:
        jpeg = array(content)
        assert not len(cutter.seek_table(jpeg, 10**6))
        assert cutter.cut(jpeg, NO_TABLE, (90, 70), (40, 50, 50, 70), 0)[0] == 0 and jpeg.tobytes() == content
    assert cutter.cut(array(ordinary), NO_TABLE, (90, 70), (40, 50, 50, 70), 0)[0] > 0
    assert cutter.cut(array(ordinary), NO_TABLE, (91, 70), (40, 50, 50, 70), 0)[0] == 0


def test_no_damage_to_a_file_or_its_table_writes_outside_the_file():
    random = np.random.default_rng(0)
    content = encoded(photograph(random, 60, 50), optimize=True)
    intact = np.concatenate([array(content), cutter.seek_table(array(content), 10**6)])
    for place in range(len(intact)):
        memory = intact.copy()
        memory[place] ^= random.integers(1, 256)
        jpeg, table = np.split(memory, [len(content)])
        before = table.copy()
        assert cutter.cut(jpeg, table, (60, 50), (20, 20, 40, 40), 0)[0] <= len(content)
        assert np.array_equal(table, before)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A folder of every kind of file, and its pack."""
    root, random = tmp_path_factory.mktemp("mixed"), np.random.default_rng(1)
    unusual = [
        partial(encoded, progressive=True),
        partial(encoded, kind="PNG"),
        lambda image, quality: encoded(image.convert("CMYK")),
    ]
    (root / "files/a").mkdir(parents=True)
    for number, encode in enumerate([*ENCODERS.values(), *unusual]):
        image = photograph(random, *random.integers(100, 400, 2).tolist())
        (root / f"files/a/{number:02}.jpg").write_bytes(encode(image, quality=75))
    assert data_command("pack", root / "files", root / "pack", "--index-cache", root / "cache") == 0
    return root


def test_only_ordinary_jpegs_get_a_seek_table(mixed):
    assert (open_index(mixed / "pack").extents.table_bytes > 0).tolist() == [True] * len(ENCODERS) + [
        False
    ] * 3


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
def test_a_lossless_pack_gives_the_batches_of_whole_images(mixed, backend, interpolation, monkeypatch):
    def images(source):
        options = {"backend": backend, "interpolation": interpolation, "threads": 2}
        batches = []
        for region_decode in (True, False):
            loader = train_loader(mixed / source, 14, 64, region_decode=region_decode, **options)
            batches += [batch for epoch in range(3) for batch in loader.epoch(epoch)]
        for mode in ("center", "squash", "border", "unscaled"):
            batches += val_loader(mixed / source, 14, 64, 110, crop_mode=mode, **options)
        return concatenated(batches)[0]

    from_pack, from_files = images("pack"), images("files")
    monkeypatch.setattr(cutter, "cut_each", lambda *_: None)
    assert torch.equal(from_pack, from_files) and torch.equal(from_files, images("files"))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("crop", [8, 64, 300])
def test_dalis_window_holds_all_that_its_filter_reads(mixed, interpolation, crop, monkeypatch):
    def pixels():
        options = {"interpolation": interpolation, "mean": PIXEL_MEAN, "std": PIXEL_STD}
        return concatenated(val_loader(mixed / "pack", 14, crop, 2 * crop, backend="dali", **options))[0]

    in_windows = pixels()
    monkeypatch.setattr("dali_imagenet.pipelines.dali_backend.pipes.needed_regions", everything)
    difference = (in_windows - pixels()).abs()
    assert difference.max() < 1.01 and difference.mean() < 0.01  # only rounding differs


def everything(boxes, **_):
    return np.tile([0, 0, 999, 999], (len(boxes), 1))
