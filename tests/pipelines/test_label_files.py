"""Encodings, class maps as other libraries write them, and label files that must not be passed over."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
from support import MakesAFolder, command, saved, tiny_flags, write_split

from dali_imagenet.pipelines import val_loader
from dali_imagenet.pipelines.sources.class_map import read_class_map
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.utils import UserError


@pytest.fixture
def flat(data):
    for split in ("train", "val"):
        shutil.copytree(data / split / "red", f"set/{split}")
    return Path("set")


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["кошка", "собака"]),
        ("shift_jis", ["犬", "猫"]),
        ("gbk", ["狗", "猫"]),
        ("cp1252", ["bär", "élan"]),
    ],
)
def test_another_encoding_is_never_read_in_silence_and_the_flag_settles_it(flat, encoding, names):
    for split in ("train", "val"):
        (flat / f"{split}.csv").write_bytes(f"0.jpg,{names[0]}\n1.jpg,{names[1]}\n".encode(encoding))
    with pytest.raises(UserError, match="--text-encoding"):
        open_index(flat / "val")
    assert val_loader(flat / "val", text_encoding=encoding).classes == names
    Path("map").write_bytes("\n".join(names[::-1]).encode(encoding))
    assert command(*tiny_flags(flat, "run", "-t", "--text-encoding", encoding, "--class-map", "map")) == 0
    assert saved("run")["classes"] == names[::-1]


def test_a_stray_byte_in_utf8_is_located(flat):
    (flat / "val.csv").write_bytes("0.jpg,café\n1.jpg,thé\n".encode() + b"2.jpg,caf\xe9\n")
    with pytest.raises(UserError, match="is not UTF-8 text, on line 3"):
        open_index(flat / "val")
    with pytest.raises(UserError, match="--text-encoding must be"):
        val_loader(flat / "val", text_encoding="base64")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("timm.pkl", pickle.dumps({"dog": 0, "cat": 1})),
        ("keras_class_indices.json", {"cat": 1, "dog": 0}),
        ("imagenet_class_index.json", {"1": ["cat", "Katze"], "0": ["dog", "Hund"]}),
        ("kaggle.json", {"0": "dog", "1": "cat"}),
        ("config.json", {"architectures": ["ViT"], "id2label": {"0": "dog", "1": "cat"}}),
        ("list.json", ["dog", "cat"]),
        ("slim.txt", b"1:cat\n0:dog\n"),
        ("cub.txt", b"1 dog\n2 cat\n"),
        ("places.txt", b"cat 1\n\ndog 0\n"),
    ],
)
def test_class_maps_of_other_libraries(name, content):
    Path(name).write_bytes(content if isinstance(content, bytes) else json.dumps(content, indent=1).encode())
    assert read_class_map(Path(name), frozenset(["cat", "dog"])).names == ["dog", "cat"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'{"cat": 2, "dog": 3}', "no class for the label 0"),
        ("a.json", b'{"cat": 0, "dog": 0}', "no class for the label 1"),
        ("a.json", b'["cat", "cat"]', "for the labels 0 and 1"),
        ("a.json", b'{"cat": ', "not valid JSON"),
        ("a.json", b'// exported today\n{"0": "cat"}', "not valid JSON.*line 1"),
        ("a.json", b'{"cat": "dog"}', "should hold a list"),
        ("a.pkl", pickle.dumps(MakesAFolder()), "not a pickle of a plain dict"),
    ],
)
def test_a_class_map_that_leaves_labels_in_doubt_is_refused(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_class_map(Path(name))
    assert not Path("made").exists()


def test_names_that_start_with_numbers_stay_whole():
    Path("map").write_text("1 euro\n2 euro coins\n")
    assert read_class_map(Path("map"), frozenset(["1 euro"])).names == ["1 euro", "2 euro coins"]


@pytest.mark.parametrize("row", ["0.jpg,1,2", "0.jpg,0,0"])
def test_a_one_hot_row_must_mark_one_class(flat, row):
    (flat / "val/_classes.csv").write_text(f"filename,cat,dog\n1.jpg,0,1\n{row}\n")
    with pytest.raises(UserError, match="line 3"):
        open_index(flat / "val")


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("set/annotations.csv", "image,kind\nred/0.jpg,cat\n"),
        ("set/train/metadata.csv", "file_name,text\nred/0.jpg,a red cat\nblue/0.jpg,a dog\n"),
        ("set/labels.csv", "id,label\nred/0.jpg,\n"),
        ("set/labels.csv", "id,size\ntrain/red/0.jpg,small\ntrain/red/1.jpg,large\ntrain/blue/0.jpg,small\n"),
    ],
)
def test_the_folders_stand_beside_a_table_of_a_few_images(data, file, text):
    shutil.copytree(data, "set")
    Path(file).write_text(text)
    Path("set/README.txt").write_text("Photographs in three colours.")
    index = open_index("set/train")
    assert (len(index), index.classes, index.label_origin) == (48, ("blue", "green", "red"), "class folders")


def test_a_table_with_another_name_is_named_if_the_images_have_no_labels(flat):
    (flat / "answers.xlsx").touch()
    with pytest.raises(UserError, match=r"If the labels are in answers\.xlsx"):
        open_index(flat / "val")


def test_a_single_class_is_refused(capsys):
    for split in ("train", "val"):
        write_split(Path("set", split), {"cat": 4}, seed=len(split))
    assert command(*tiny_flags("set", "run")) == 2 and "one class, cat" in capsys.readouterr().err


def test_a_list_of_paths_takes_the_class_folders_and_not_those_inside_them():
    for name in ("cat", "dog"):
        write_split(Path("train", name), {"day": 1, "night": 1})
    Path("train.txt").write_text("".join(f"{path}\n" for path in Path().glob("train/*/*/*")))
    assert open_index("train").classes == ("cat", "dog")
