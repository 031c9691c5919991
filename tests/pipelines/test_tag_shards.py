"""Tags in Parquet, TFRecord, RecordIO and tar shards, and in packs."""

import json
from pathlib import Path

import pytest
from layouts import write_recordio, write_tar
from support import FIXTURES, data_command
from tagged import NAMES, TAGS, marks, numbers, picture, tags_in, write_pictures, write_table

from dali_imagenet.pipelines.splits.open import IndexOptions, open_split
from dali_imagenet.utils import UserError

NUMBERED = [tuple(map(str, numbers(tags))) for tags in TAGS]


def opened(path="set/train", **options):
    return open_split(Path(path).absolute(), IndexOptions(**options))


def parquet(fields):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rows = [{"image": picture(number), **fields(tags)} for number, tags in enumerate(TAGS)]
    Path("set").mkdir()
    pq.write_table(pa.Table.from_pylist(rows), "set/train.parquet", compression="none")


def tar(fields):
    members = []
    for number, tags in enumerate(TAGS):
        members += [(f"{number}.jpg", picture(number)), (f"{number}.json", json.dumps(fields(tags)).encode())]
    write_tar(Path("set/train.tar"), members)


def tfrecord(fields):
    """With the library's message classes, since its writer takes no empty list."""
    library = pytest.importorskip("tfrecord")
    messages = library.example_pb2

    def feature(value):
        values = value if isinstance(value, list) else [value]
        values = [item.encode() if isinstance(item, str) else item for item in values]
        if values and isinstance(values[0], bytes):
            return messages.Feature(bytes_list=messages.BytesList(value=values))
        if values and isinstance(values[0], float):
            return messages.Feature(float_list=messages.FloatList(value=values))
        return messages.Feature(int64_list=messages.Int64List(value=values))

    Path("set").mkdir()
    with Path("set/train.tfrecord").open("wb") as file:
        for number, tags in enumerate(TAGS):
            features = {
                key: feature(value) for key, value in {"image": picture(number), **fields(tags)}.items()
            }
            record = messages.Example(features=messages.Features(feature=features)).SerializeToString()
            length, checksum = len(record).to_bytes(8, "little"), library.TFRecordWriter.masked_crc
            file.write(length + checksum(length) + record + checksum(record))


@pytest.mark.parametrize("write", [parquet, tar, tfrecord])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (lambda tags: {"tags": list(tags)}, TAGS),
        (lambda tags: {"labels": numbers(tags)}, NUMBERED),
        (lambda tags: {"label": marks(tags)}, NUMBERED),
        (lambda tags: {"label": list(map(float, marks(tags)))}, NUMBERED),
    ],
)
def test_lists_need_no_flag(write, fields, expected):
    write(fields)
    assert tags_in(opened()) == expected
    with pytest.raises(UserError, match="--no-multi-label"):
        opened(multi_label=False)


@pytest.mark.parametrize("write", [parquet, tar, tfrecord])
def test_text_needs_a_flag(write):
    write(lambda tags: {"label": ";".join(tags)})
    with pytest.raises(UserError, match=r"(?s)--multi-label.*--no-multi-label"):
        opened()
    assert tags_in(opened(multi_label=True)) == TAGS
    assert len(opened(multi_label=False).classes) == 6


@pytest.mark.parametrize("write", [parquet, tar])
def test_a_single_label_goes_before_tags_unless_the_flag_asks_for_them(write):
    write(lambda tags: {"label": len(tags), "tags": list(tags)})
    assert not opened().is_multi_label
    assert tags_in(opened(multi_label=True)) == TAGS


def test_parquet_with_a_column_for_each_class():
    parquet(lambda tags: {"note": "x", **dict(zip(NAMES, map(bool, marks(tags)), strict=True))})
    assert tags_in(opened()) == TAGS
    assert opened(label_column="dog:night").classes == ("dog", "night")


@pytest.mark.slow
def test_parquet_as_datasets_writes_a_list_of_class_labels():
    datasets = pytest.importorskip("datasets")
    names = [*NAMES, "absent"]
    features = datasets.Features(
        image=datasets.Image(), kinds=datasets.Sequence(datasets.ClassLabel(names=names))
    )
    images = [{"bytes": picture(number), "path": None} for number in range(len(TAGS))]
    table = datasets.Dataset.from_dict({"image": images, "kinds": list(map(numbers, TAGS))}, features)
    table.to_parquet("set/train.parquet")
    assert tags_in(opened()) == TAGS and list(opened().classes) == names


def test_tfrecord_with_names_beside_the_numbers():
    tfrecord(
        lambda tags: {"image/class/label": [n + 1 for n in numbers(tags)], "image/class/text": list(tags)}
    )
    assert tags_in(opened()) == TAGS


def test_recordio():
    write_recordio(Path("set/train.rec"), [(picture(n), marks(tags)) for n, tags in enumerate(TAGS)])
    assert tags_in(opened()) == NUMBERED
    padded = [(picture(n), [*numbers(tags), -1, -1, -1][:3]) for n, tags in enumerate(TAGS)]
    write_recordio(Path("set/train.rec"), padded)
    with pytest.raises(UserError, match="--multi-label"):
        opened()
    assert tags_in(opened(multi_label=True)) == NUMBERED


def test_a_pack_keeps_the_tags_and_gives_them_back(capsys):
    rows = TAGS * 10  # two shards
    write_pictures("set/train", len(rows))
    write_table("set/train.csv", "image,tags", " ".join, rows)
    expected = tags_in(opened(multi_label=True))
    assert data_command("pack", "set", "pack", "--multi-label") == 0
    assert tags_in(opened("pack/train")) == expected
    with pytest.raises(UserError, match="--no-multi-label"):
        opened("pack/train", multi_label=False)

    Path("pack/train/00001.shard").unlink()
    assert data_command("pack", "set", "pack", "--multi-label") == 0
    assert "Wrote 6 images" in capsys.readouterr().out
    assert data_command("unpack", "pack", "again") == 0
    assert tags_in(opened("again/train")) == expected


def test_a_pack_with_single_labels_keeps_format_2():
    write_pictures("set/train/cat", 1)
    assert data_command("pack", "set", "pack") == 0
    assert json.loads(Path("pack/train/dali-imagenet-pack.json").read_text())["format_version"] == 2


def test_format_3_opens():
    assert tags_in(opened(FIXTURES / "pack-v3")) == [("blue", "round"), (), ("red",)]


@pytest.mark.parametrize(("name", "version"), [("pack-v3", 2), ("pack-v2", 3)])
def test_a_shard_whose_version_is_altered_is_damaged(name, version):
    Path("pack").mkdir()
    for file in (FIXTURES / name).iterdir():
        content = file.read_bytes()
        Path("pack", file.name).write_bytes(
            content.replace(content[:9], b"DALIPACK" + bytes([version]), file.suffix == ".shard")
        )
    with pytest.raises(UserError, match="does not start as a shard does"):
        opened("pack")
