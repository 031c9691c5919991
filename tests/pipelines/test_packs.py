"""`data pack`: writing, reading, resuming and repairing packs."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.lib.recfunctions import require_fields
from PIL import Image
from support import (
    FIXTURES,
    assert_same_training,
    command,
    concatenated,
    data_command,
    metrics,
    on_ranks,
    pixel_distance,
    signalled,
    snapshot,
    tiny_flags,
    train_on_ranks,
    write_split,
)
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from dali_imagenet.pipelines import train_loader, val_loader
from dali_imagenet.pipelines.decode.batches import BatchReader
from dali_imagenet.pipelines.decode.buffers import BufferPool
from dali_imagenet.pipelines.decode.reader import ImageReader
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.sources import folders, packs
from dali_imagenet.pipelines.sources.packs import (
    MANIFEST,
    PackSettings,
    read_manifest,
    write_manifest,
)
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.pipelines.tools import pack_writer
from dali_imagenet.utils import UserError, files

BACKENDS = ["dali", "torch"]


pack = partial(data_command, "pack")


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(pack_writer, "_MIN_IMAGES_PER_SHARD", 16)


def everything(dataset, backend, **options):
    training = train_loader(dataset / "train", 8, 24, backend=backend, **options)
    return concatenated([*training.epoch(1), *val_loader(dataset / "val", 8, 24, 32, backend=backend)])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("encoding", ["jpeg", "raw"])
@pytest.mark.parametrize("region_decode", [True, False])
def test_without_a_size_a_pack_gives_the_folders_batches(data, backend, encoding, region_decode):
    assert pack(data, "pack", "--encoding", encoding) == 0
    (images, *rest), (expected, *expected_rest) = (
        everything(source, backend, region_decode=region_decode) for source in (Path("pack"), data)
    )
    assert all(map(torch.equal, rest, expected_rest))
    assert torch.equal(images, expected) if encoding == "jpeg" else pixel_distance(images, expected) < 0.05


def test_bytes_names_and_classes_are_kept(tmp_path):
    folder = write_split(tmp_path / "split", {"red": 20, "empty": 0, "grün": 2})
    Image.open(folder / "red/0.jpg").save(folder / os.fsdecode(b"red/latin-\xe9.png"))
    assert pack(folder, "pack") == 0
    packed, source = open_index("pack"), open_index(folder)
    assert packed.classes == source.classes and np.array_equal(packed.labels, source.labels)
    assert [packed.path(i) for i in range(23)] == [source.path(i) for i in range(23)]
    assert all(ImageReader(packed).read(i) == (folder / packed.path(i)).read_bytes() for i in range(23))


@pytest.mark.parametrize(("flags", "distance"), [("--encoding raw", 0), ("--quality 100", 4), ("", 6)])
def test_size_caps_the_shorter_side_and_enlarges_nothing(data, flags, distance):
    assert pack(data, "pack", "--size", 50, *flags.split()) == 0
    packed, source = open_index("pack/train"), open_index(data / "train")
    assert np.array_equal(packed.sizes.min(axis=1), source.sizes.min(axis=1).clip(max=50))
    for i, size in enumerate(packed.sizes.tolist()):
        expected = Image.open(source.root / source.path(i)).resize(size, Image.Resampling.BILINEAR)
        allowed = distance if size != source.sizes[i].tolist() else 0
        assert abs(ImageReader(packed).pixels(i) - np.asarray(expected, float)).mean() <= allowed


@pytest.mark.slow
def test_a_run_on_a_pack_is_the_run_on_its_folders(data):
    assert pack(data, "pack") == 0
    Path("pack").rename("moved")
    for source, folder in ((data, "first"), ("moved", "second")):
        train_on_ranks(2, *tiny_flags(source, folder, "--loader", "torch"))
        assert command("-e", "--resume", folder, "--predictions", f"{folder}/p.csv") == 0
    for name in ("log.txt", "p.csv"):
        assert Path("first", name).read_text() == Path("second", name).read_text()
    assert metrics("second")[-1]["train_samples"] == 48


def test_validation_labels_follow_a_packed_training_set(tmp_path):
    write_split(tmp_path / "set/train", {"blue": 1, "green": 1, "red": 1})
    write_split(tmp_path / "set/held", {"blue": 1, "red": 1})
    assert pack("set", "pack", "-v", "held") == 0
    assert concatenated(val_loader("pack/val", 4, 16, 18))[1].tolist() == [0, 2]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("encoding", ["jpeg", "raw"])
def test_damage_to_an_image_is_named_and_repaired(data, backend, encoding, capsys):
    assert pack(data, "pack", "--encoding", encoding) == 0
    intact, victim = snapshot("pack"), Path("pack/train/00001.shard")
    content = bytearray(victim.read_bytes())
    content[len(content) // 2] ^= 1
    victim.write_bytes(content)
    assert command(*tiny_flags("pack", "run", "--loader", backend)) == 2
    assert "train/00001.shard is damaged: the image green/" in capsys.readouterr().err
    assert pack(data, "pack", "--encoding", encoding) == 0
    assert "4 of 5 shards" in capsys.readouterr().out and snapshot("pack") == intact


@pytest.mark.parametrize("name", ["00000.shard", MANIFEST])
def test_no_change_to_any_byte_goes_unnoticed(tmp_path, name):
    (tmp_path / "split/a").mkdir(parents=True)
    for number in range(2):
        Image.new("RGB", (3, 2), (number, 9, 200)).save(tmp_path / f"split/a/{number}.png")
    assert pack("split", "pack", "--encoding", "raw") == 0
    victim = Path("pack", name)
    intact = victim.read_bytes().rstrip(b"\n") if name == MANIFEST else victim.read_bytes()
    flipped = [intact[:i] + bytes([intact[i] ^ 1]) + intact[i + 1 :] for i in range(len(intact))]
    for damaged in [*flipped, *(intact[:i] for i in range(len(intact))), intact + b"\0", None]:
        if damaged is None:
            victim.unlink()
        else:
            victim.write_bytes(damaged)
        with pytest.raises(UserError, match=f"{name} is damaged"):
            images = ImageReader(open_index("pack"))
            images.read(0), images.read(1)


def test_swapped_shards_and_newer_formats_are_refused(data):
    assert pack(data, "pack") == 0
    shutil.copy("pack/train/00000.shard", "pack/train/00001.shard")
    with pytest.raises(UserError, match=r"00001\.shard is damaged: it belongs to another pack"):
        open_index("pack/train")
    Path("pack/val", MANIFEST).write_text(json.dumps({"format_version": 4}))
    with pytest.raises(UserError, match=r"format 4.*Upgrade"):
        open_index("pack/val")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("length", [0, 100])
def test_a_shard_that_is_cut_short_in_mid_run_is_named(data, backend, length):
    assert pack(data, "pack") == 0
    loader = train_loader("pack/train", 8, 16, backend=backend)
    list(loader.epoch(0))
    os.truncate("pack/train/00002.shard", length)
    with pytest.raises(UserError, match=r"00002\.shard is damaged"):
        list(loader.epoch(1))


def _cut_the_shards_once_a_batch_is_read(split, backend):
    """The worst moment: the images have been verified, and the decoder has yet to see them."""
    loader, read_whole = train_loader(split, 48, 16, backend=backend, threads=1), BatchReader._read_whole
    verified = []

    def read_and_cut(self, ids):
        result = read_whole(self, ids)
        verified.extend(ids)
        if len(verified) == 48:
            for shard in split.glob("*.shard"):
                os.truncate(shard, 0)
        return result

    expected = concatenated(loader.epoch(0))
    BatchReader._read_whole = read_and_cut
    assert all(map(torch.equal, concatenated(loader.epoch(0)), expected))
    with pytest.raises(UserError, match=r"\d\.shard is damaged: it has been cut short"):
        list(loader.epoch(1))


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["jpeg", "raw"])
def test_a_shard_that_is_cut_under_the_decoder_does_not_kill_the_process(data, tmp_path, backend, encoding):
    assert pack(data / "train", "pack", "--encoding", encoding) == 0
    on_ranks(1, _cut_the_shards_once_a_batch_is_read, tmp_path / "pack", backend, join_group=False)


def test_a_pack_is_read_in_parts_and_reopened_after_a_stale_handle(data, monkeypatch):
    assert pack(data / "val", "pack") == 0
    images, preadv, calls = ImageReader(open_index("pack")), os.preadv, []

    def unreliable(file, buffers, start):
        calls.append(start)
        if len(calls) == 2:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return preadv(file, [buffers[0][:100]], start)

    monkeypatch.setattr(files, "_RETRY_SECONDS", (0,))
    monkeypatch.setattr(os, "preadv", unreliable)
    assert images.read(0) == (data / "val/blue/0.jpg").read_bytes()


def test_a_batchs_memory_is_reused_only_when_nothing_refers_to_it():
    pool = BufferPool()
    held = np.frombuffer(pool.take(100)[10:20], np.uint8)[::2]
    first = held.ctypes.data - 10
    other = pool.take(100)
    assert np.asarray(other).ctypes.data != first
    del held
    assert np.asarray(pool.take(110)).ctypes.data == first


def test_an_image_overwritten_since_indexing_is_not_packed_with_its_old_size(data, monkeypatch):
    monkeypatch.setattr(folders, "_MAX_STAT_CALLS", 1)
    stale = open_index(shutil.copytree(data / "val", "val"))
    Image.new("RGB", (640, 560)).save("val/red/3.jpg")
    with pytest.raises(UserError, match=r"red/3\.jpg: changed since it was indexed"):
        pack_writer.write_packs({Path("stale"): stale}, PackSettings(), 1)
    assert pack("val", "pack") == 0 and [640, 560] in open_index("pack").sizes.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_stopped_packing_continues_to_the_same_bytes(tmp_path, stop, capsys, monkeypatch):
    monkeypatch.setattr(pack_writer, "_MIN_IMAGES_PER_SHARD", 64)
    (tmp_path / "set/train/a").mkdir(parents=True)
    Image.effect_noise((600, 600), 50).save(tmp_path / "photo.jpg")
    for number in range(640):
        (tmp_path / f"set/train/a/{number}.jpg").symlink_to(tmp_path / "photo.jpg")
    arguments = [sys.executable, "-m", "dali_imagenet", "data", "pack", "set", "pack", "--size=32"]
    restore_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(arguments, preexec_fn=restore_ctrl_c) as packing:
        while not Path("pack/train/00001.shard").exists():
            assert packing.poll() is None
            time.sleep(0.005)
        packing.send_signal(signal.SIGSTOP)
        assert pack("set", "pack", "--size", 32) == 2 and "Another process" in capsys.readouterr().err
        packing.send_signal(stop)
        packing.send_signal(signal.SIGCONT)
    assert packing.returncode in (-signal.SIGKILL, 130)
    with pytest.raises(UserError, match=r"unfinished.*--size 32"):
        open_index("pack/train")
    first_written = Path("pack/train/00000.shard").stat().st_mtime_ns
    assert pack("set", "pack", "--size", 32) == pack("set", "unbroken", "--size", 32) == 0
    assert Path("pack/train/00000.shard").stat().st_mtime_ns == first_written
    assert sorted(snapshot("pack").values()) == sorted(snapshot("unbroken").values())


def test_the_estimate_of_space_is_near_and_a_full_disk_is_found_first(real_images, monkeypatch, capsys):
    arguments = (real_images / "mini", "--size", 128)
    assert pack(*arguments, "first") == 0
    needed = sum(map(len, snapshot("first").values()))
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(0.85 * needed)))
    assert pack(*arguments, "second") == 2 and "needs about" in capsys.readouterr().err
    assert not snapshot("second")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(1.25 * needed)))
    assert pack(*arguments, "second") == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere new", "no data folder"),
        ("set set", "would be inside"),
        ("set set/train/red/pack", "would be inside"),
        ("set other", "not empty, and is not a pack"),
        ("set pack --size 20", "holds a pack made with --encoding jpeg"),
        ("other pack", "holds a pack of other images"),
        ("set pack/train/00000.shard", "Cannot write in"),
        ("set new -v held", "no folder held/"),
        ("set new --size 0", "at least 1"),
        ("set new --size 20 --quality 101", "at most 100"),
        ("set new --quality 80", "needs --size"),
        ("set new --encoding png", "invalid choice"),
    ],
)
def test_mistakes_are_explained_and_change_nothing(tmp_path, arguments, message, capsys):
    write_split(tmp_path / "set/train", {"red": 2})
    write_split(tmp_path / "other/train", {"red": 3})
    assert pack("set", "pack") == 0
    before = snapshot(".")
    assert pack(*arguments.split()) == 2
    assert message in capsys.readouterr().err and snapshot(".") == before


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("encoding", ["jpeg", "raw"])
def test_format_1_opens(backend, encoding):
    loader = val_loader(FIXTURES / f"pack-v1-{encoding}", 4, 4, 4, backend=backend, mean=[0] * 3, std=[1] * 3)
    images, labels, ids = concatenated(loader)
    assert [loader.path(i) for i in ids] == ["blue/a.png", "red/b.png", "red/c.png"]
    assert loader.classes == ["blue", "red"] and labels.tolist() == [0, 1, 1]
    assert loader.index.sizes.tolist() == [[12, 8], [8, 16], [4, 4]]
    colors = torch.tensor([[0.0, 0, 200], [200, 0, 0], [100, 0, 0]])
    torch.testing.assert_close(255 * images.mean(dim=(2, 3)), colors, atol=2, rtol=0)


def test_the_speed_counts_only_the_images_that_were_written(data, capsys):
    assert pack(data, "pack") == 0 and "Wrote 74 images" in capsys.readouterr().out
    Path("pack/train/00001.shard").unlink()
    assert pack(data, "pack") == 0 and "Wrote 16 images" in capsys.readouterr().out
    assert pack(data, "pack") == 0 and "images/s" not in capsys.readouterr().out


def test_format_2_opens(backend):
    loader = val_loader(FIXTURES / "pack-v2", 4, 8, 32, backend=backend, mean=[0] * 3, std=[1] * 3)
    images, labels, ids = concatenated(loader)
    assert [loader.path(i) for i in ids] == ["blue/a.jpg", "red/b.jpg", "red/c.png"]
    assert loader.classes == ["blue", "red"] and labels.tolist() == [0, 1, 1]
    assert (loader.index.extents.table_bytes > 0).tolist() == [True, True, False]
    colors = torch.tensor([[30.0, 30, 200], [200, 30, 30], [100, 30, 30]])  # in the centre, on grey
    torch.testing.assert_close(255 * images.mean(dim=(2, 3)), colors, atol=3, rtol=0)


def pack_in_format_1(source, target):
    """As its release wrote it: no seek tables, and no column for their lengths."""
    assert pack(source, target) == 0
    for split in Path(target).iterdir():
        checksums = []
        for path in sorted(split.glob("*.shard")):
            index, stored = packs.read_shard_index(path), path.read_bytes()
            records = require_fields(index.records, packs._RECORDS[1])
            content = packs._HEADER.pack(packs._MAGIC, 1)
            for record in records:
                image = stored[slice(*record["span"])]
                record["span"], record["checksum"] = (
                    (len(content), len(content + image)),
                    xxh3_64_intdigest(image),
                )
                content += image
            table = packs._INDEX_HEAD.pack(len(records), index.origin) + records.tobytes() + index.paths
            path.write_bytes(content + table + packs._FOOTER.pack(len(content), xxh3_64_digest(table)))
            checksums.append(packs.read_shard_index(path).checksum)
        write_manifest(split, replace(read_manifest(split), shards=checksums, format_version=1))


def test_packing_again_brings_a_pack_of_format_1_up_to_date(data):
    pack_in_format_1(data, "pack")
    assert not open_index("pack/train").is_cut
    assert all(map(torch.equal, everything(Path("pack"), "torch"), everything(data, "torch")))
    assert pack(data, "pack") == pack(data, "new") == 0
    assert list(snapshot("pack").values()) == list(snapshot("new").values())


def test_a_shard_that_claims_the_other_format_is_damaged(data):
    pack_in_format_1(data, "old")
    assert pack(data, "new") == 0
    for name in ("old", "new"):
        content = bytearray(Path(name, "val/00000.shard").read_bytes())
        content[8] ^= 3
        Path(name, "val/00000.shard").write_bytes(content)
        with pytest.raises(UserError, match=r"00000\.shard is damaged"):
            open_index(f"{name}/val")


def test_damage_to_a_seek_table_is_named_and_repaired(data, backend):
    assert pack(data / "val", "pack") == 0
    extents, intact = open_index("pack").extents, snapshot("pack")
    shard, _, end = extents.spans[extents.table_bytes.argmax()]
    victim = Path("pack", extents.files[shard])
    content = bytearray(victim.read_bytes())
    content[end + extents.table_bytes.max() - 1] ^= 1
    victim.write_bytes(content)
    with pytest.raises(UserError, match=rf"{victim.name} is damaged: the image"):
        list(val_loader("pack", 8, 24, 32, backend=backend))
    assert pack(data / "val", "pack") == 0 and snapshot("pack") == intact


@pytest.mark.slow
def test_a_run_resumes_on_the_other_format(data, capsys):
    pack_in_format_1(data, "old")
    assert pack(data, "new") == 0 and open_index("new/train").is_cut
    assert command(*tiny_flags("new", "unbroken")) == 0
    signalled(signal.SIGTERM, 2, *tiny_flags("old", "run"))
    assert command("--resume", "run", "-d", "new") == 0
    printed = "".join(capsys.readouterr())
    assert "after step 2" in printed and "changed" not in printed
    assert_same_training("run", "unbroken")


def test_unpack_gives_the_files_back_and_overwrites_nothing(data, capsys):
    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*/*")}

    assert pack(data, "pack") == 0
    assert data_command("unpack", "pack", "files") == data_command("unpack", "pack", "files") == 0
    assert files(Path("files")) == files(data)
    Path("files/val/red/1.jpg").write_text("edited")
    assert data_command("unpack", "pack", "files") == 2
    assert "red/1.jpg is there already" in capsys.readouterr().err
    assert Path("files/val/red/1.jpg").read_text() == "edited"


def test_unpack_refuses_what_it_cannot_give_back(data, capsys):
    assert pack(data, "resized", "--size", 20) == 0
    outside = DatasetIndex.of(data / "val", ["a"], ["../val/red/0.jpg"], None, [0])
    outside.sizes[0] = Image.open(data / "val/red/0.jpg").size
    pack_writer.write_packs({Path("outside"): outside}, PackSettings(), 1)
    for source, message in {"resized": "--size 20", data: "is not a pack", "outside": "outside the"}.items():
        assert data_command("unpack", source, "files") == 2 and message in capsys.readouterr().err
    assert not Path("files").exists()


@pytest.mark.parametrize("encoding", ["jpeg", "raw"])
def test_validation_is_packed_without_loss(data, backend, encoding):
    assert pack(data, "pack", "--size", 24, "--encoding", encoding) == 0
    assert open_index("pack/train").sizes.min(axis=1).max() == 24
    files, packed = (
        concatenated(val_loader(split, 8, 32, 36, backend=backend))[0] for split in (data / "val", "pack/val")
    )
    assert torch.equal(files, packed)


def test_validation_from_a_raw_pack_is_not_encoded_as_jpeg(data):
    assert pack(data, "raw", "--encoding", "raw") == pack("raw", "pack", "--size", 24) == 0
    first, second = (concatenated(val_loader(f"{top}/val", 8, 32, 36))[0] for top in ("raw", "pack"))
    assert torch.equal(first, second)
