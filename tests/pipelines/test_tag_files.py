"""Tags in label files: each form is read rightly, or refused with a flag that works."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import concatenated, data_command
from tagged import NAMES, TAGS, marks, numbers, tags_in, write_pictures, write_table

from dali_imagenet.pipelines import train_loader, val_loader
from dali_imagenet.pipelines.splits.open import IndexOptions, open_split
from dali_imagenet.pipelines.tags import Tags
from dali_imagenet.utils import UserError

NUMBERED = [tuple(map(str, numbers(tags))) for tags in TAGS]


@pytest.fixture(autouse=True)
def _pictures(_temporary_working_directory):
    write_pictures("set/train")


def opened(split="train", **options):
    return open_split(Path("set", split).absolute(), IndexOptions(**options))


def refusal(**options):
    with pytest.raises(UserError) as caught:
        opened(**options)
    return str(caught.value)


def row_of(yes, no):
    return lambda tags: ",".join(yes if mark else no for mark in marks(tags))


def quoted(text):
    return '"' + text.replace('"', '""') + '"'


@pytest.mark.parametrize("separator", [" ", ";", "|", ",", ", ", " | "])
def test_text_that_looks_like_tags_needs_a_flag(separator):
    write_table("set/train.csv", "image,tags", lambda tags: quoted(separator.join(tags)))
    assert tags_in(opened(multi_label=True)) == TAGS
    assert re.search("--multi-label +3 tags.*\n +--no-multi-label +6 classes", refusal())


def test_combinations_are_classes_only_while_the_flag_says_so():
    names = ["orange", "juice", "orange juice"]
    write_table("set/train.csv", "image,label", str, names)
    index = opened(multi_label=False)
    assert not index.is_multi_label and list(index.classes) == sorted(names)
    assert "--no-multi-label" in refusal()  # although that index is in the cache


@pytest.mark.parametrize(
    "names",
    [
        ["tiger", "tiger shark"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "crane"],
        ["red fox", "grey fox", "grey whale"],
    ],
)
def test_ordinary_class_names_need_no_flag(names):
    write_table("set/train.csv", "image,label", quoted, names)
    assert not opened().is_multi_label and list(opened().classes) == sorted(names)


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("labels", lambda tags: quoted(json.dumps(tags)), TAGS),
        ("labels", lambda tags: quoted(str(list(tags))), TAGS),
        ("labels", lambda tags: quoted(str(np.array(tags))), TAGS),
        ("labels", lambda tags: quoted(str(numbers(tags))), NUMBERED),
        ("labels", lambda tags: str(np.array(marks(tags), float)), NUMBERED),
        ("cat,dog,night", row_of("1", "0"), TAGS),
        ("cat,dog,night", row_of("1.0", ""), TAGS),
        ("cat,dog,night", row_of("True", "False"), TAGS),
        ("cat,dog,night", row_of("1", "-1"), TAGS),
        ("cat,dog,night,fold", lambda tags: f"{row_of('1', '0')(tags)},{len(tags) % 2}", TAGS),
    ],
)
def test_lists_and_columns_need_no_flag(header, cells, expected):
    write_table("set/train.csv", f"image,{header}", cells)
    assert tags_in(opened()) == expected
    assert tags_in(opened()) == expected  # from the cache
    assert "--no-multi-label" in refusal(multi_label=False)


def test_json_lines_keep_any_name():
    rows = [["it's", 'a "b", c'], ["tiger shark"], ["x;y", "back\\slash"], []]
    lines = (json.dumps({"file_name": f"{number}.jpg", "tags": tags}) for number, tags in enumerate(rows))
    Path("set/train/metadata.jsonl").write_text("\n".join(lines))
    assert tags_in(opened()) == [tuple(sorted(tags)) for tags in rows]


@pytest.mark.parametrize(("header", "cell"), [("label", '"[""{}""]"'), ("cat,dog", "{}")])
def test_one_item_or_mark_in_every_row_is_one_class(header, cell):
    rows = ["cat", "dog"] if header == "label" else ["1,0", "0,1"]
    write_table("set/train.csv", f"image,{header}", cell.format, rows)
    assert not opened().is_multi_label and opened().classes == ("cat", "dog")
    assert tags_in(opened(multi_label=True)) == [("cat",), ("dog",)]


def test_repeated_rows_need_the_flag_and_keep_their_spaces():
    Path("set/train.csv").write_text(
        "image,label\n0.jpg,traffic light\n0.jpg,car\n1.jpg,car\n2.jpg,\n1.jpg,car\n"
    )
    assert "--multi-label" in refusal()
    assert tags_in(opened(multi_label=True)) == [("car", "traffic light"), ("car",), ()]


@pytest.mark.parametrize(("cell", "problem"), [("N/A", "has no label"), ("[a]", "not a list")])
def test_a_cell_that_is_no_set_of_tags_is_located(cell, problem):
    write_table("set/train.csv", "image,tags", str, [cell, "a;b"] if cell == "N/A" else ["a;b", cell])
    assert re.search(f"line 2: 0.jpg .*{problem}", refusal(multi_label=True))


@pytest.mark.parametrize("slip", ["nan", "0.5", "yes"])
def test_a_slip_in_a_column_drops_no_class(slip):
    write_table("set/train.csv", "image,cat,dog,night", str, ["1,1,1", f"{slip},1,0", "0,0,1", "1,0,0"])
    assert f"line 3: cat is {slip}, not 0 or 1" in refusal(multi_label=True)


def test_the_flag_chooses_the_tags_among_other_columns():
    write_table("set/train.csv", "image,label,tags", lambda tags: f"{len(tags) % 2},{' '.join(tags)}")
    assert opened().classes == ("0", "1") and tags_in(opened(multi_label=True)) == TAGS


@pytest.mark.parametrize(
    ("cell", "tags"),
    [("3 4", ("3", "4")), ("n00000001 1 2 3 4 n00000002 1 2 3 4", ("n00000001", "n00000002"))],
)
def test_several_numbers_or_boxes_in_one_cell(cell, tags):
    write_table("set/train.csv", "id,PredictionString", str, [cell])
    assert "--multi-label" in refusal() and tags_in(opened(multi_label=True)) == [tags]


def test_human_protein_atlas():
    write_table("set/train.csv", "Id,Target", str, ["16 0", "7 1 2 0", "5"])
    assert "--multi-label" in refusal()
    index = opened(multi_label=True)
    assert tags_in(index) == [("0", "16"), ("0", "1", "2", "7"), ("5",)] and len(index.classes) == 17
    assert len(opened(multi_label=False).classes) == 3


@pytest.mark.slow
def test_chest_xray_14(capsys):
    rows = ["Mass|Edema,0,M,.14,.14", "No Finding,1,M,.17,.17", "Edema,0,F,.14,.14", "No Finding,0,F,.2,.2"]
    header = "Image Index,Finding Labels,Follow-up #,Patient Gender,OriginalImagePixelSpacing[x,y]"
    Path("set/train").rename("set/images")
    write_table("set/Data_Entry_2017.csv", header, str, rows)
    Path("set/train.txt").write_text("".join(f"{number}.jpg\n" for number in range(4)))
    flags = re.search(r"--label-column 'Finding Labels' --multi-label", refusal())[0]
    assert data_command("check", "set", *shlex.split(flags), "--json") == 0
    out = capsys.readouterr().out
    assert json.loads(out)["splits"]["train"]["classes"] == {"Edema": 2, "Mass": 1, "No Finding": 2}
    assert tags_in(opened(multi_label=True))[0] == ("Edema", "Mass")


def test_celeba():
    lines = (f"{n}.jpg " + " ".join(f"{2 * m - 1:2}" for m in marks(tags)) for n, tags in enumerate(TAGS))
    Path("set/train.txt").write_text("\n".join([str(len(TAGS)), " ".join(NAMES) + " ", *lines]))
    assert tags_in(opened()) == TAGS


def test_chexpert():
    rows = ["Male,68,1.0,,", "Female,87,,-1.0,1.0", "Male,83,,0.0,1.0", "Male,41,,1.0,1.0"]
    write_table("set/train.csv", "Path,Sex,Age,No Finding,Edema,Support Devices", str, rows)
    assert "--label-column 'No Finding:Support Devices'" in refusal()
    assert "--uncertain-tags absent" in refusal(multi_label=True)
    for uncertain, tags in (("present", ("Edema", "Support Devices")), ("absent", ("Support Devices",))):
        index = opened(label_column="No Finding:Support Devices", uncertain_tags=uncertain)
        assert tags_in(index)[:3] == [("No Finding",), tags, ("Support Devices",)]


def test_open_images():
    rows = ["0,human,/m/a,1", "0,human,/m/b,0", "0,human,/m/c,1", "1,human,/m/a,0", "2,human,/m/b,1"]
    table = Path("set/train.csv")
    table.write_text("\n".join(["ImageID,Source,LabelName,Confidence", *rows]))
    assert "--multi-label" in refusal()
    assert tags_in(opened(multi_label=True)) == [("/m/a", "/m/c"), (), ("/m/b",)]
    table.write_text(table.read_text() + "\n1,machine,/m/c,0.7")
    assert "--uncertain-tags present" in refusal(multi_label=True)
    assert tags_in(opened(multi_label=True, uncertain_tags="present"))[1] == ("/m/c",)


def test_columns_of_facts_beside_class_folders_are_no_tags(data):
    shutil.copytree(data / "val", "set/val")
    names = sorted(path.relative_to("set/val") for path in Path("set/val").rglob("*.jpg"))
    rows = (f"{name},{number % 2},{number % 3 % 2}\n" for number, name in enumerate(names))
    Path("set/quality.csv").write_text("image,is_blurred,is_dark\n" + "".join(rows))
    assert opened("val").classes == ("blue", "green", "red")


def test_copies_in_class_folders_are_one_image_with_tags():
    for number, tags in enumerate(TAGS):
        for tag in tags:
            Path("set/val", tag).mkdir(parents=True, exist_ok=True)
            shutil.copy(f"set/train/{number}.jpg", f"set/val/{tag}")
    assert sorted(tags_in(opened("val", multi_label=True))) == sorted(filter(None, TAGS))


def test_validation_is_split_as_training_is():
    write_table("set/train.csv", "image,tags", str, ["tiger shark;sea", "sea", "tiger"])
    write_pictures("set/val", 2, first=10)
    write_table("set/val.csv", "image,tags", str, ["tiger shark", "tiger"])
    loader = val_loader("set/val", multi_label=True, backend="torch")
    assert loader.classes == ["sea", "tiger", "tiger shark"]
    assert tags_in(loader.index) == [("tiger shark",), ("tiger",)]


def test_both_loaders_deliver_rows_of_0_and_1(backend):
    write_table("set/train.csv", "image,cat,dog,night", row_of("1", "0"))
    expected = torch.tensor(list(map(marks, TAGS)), dtype=torch.float32)
    for loader in (
        train_loader("set/train", 3, 8, backend=backend),
        val_loader("set/train", 3, 8, 8, backend=backend),
    ):
        _, labels, ids = concatenated(loader.epoch(0))
        assert len(ids) >= 6 and labels.dtype == torch.float32 and torch.equal(labels, expected[ids])


def test_what_has_no_meaning_for_tags_is_refused():
    write_table("set/train.csv", "image,cat,dog,night", row_of("1", "0"))
    with pytest.raises(UserError, match="balance_classes draws"):
        train_loader("set/train", balance_classes=True)
    pipes = pytest.importorskip("dali_imagenet.pipelines.dali_backend.pipes")
    with pytest.raises(UserError, match="Use train_loader"):
        pipes.HybridTrainPipe(2, 1, None, "set/train", 8, dali_cpu=True)


def test_subsets_and_new_labels_equal_those_of_a_dense_matrix():
    random = np.random.default_rng(0)
    dense = random.random((50, 9)) < 0.2
    tags, ids = Tags.of([np.flatnonzero(row)[::-1] for row in dense]), random.integers(50, size=70)
    assert np.array_equal(tags.subset(ids).multi_hot(9), dense[ids])
    merged = tags.translated(np.array([1, 1, 0, -1, -1, -1, -1, -1, -1], np.int32))
    assert np.array_equal(merged.multi_hot(2), np.column_stack([dense[:, 2], dense[:, 0] | dense[:, 1]]))
    assert len(merged.labels) == merged.multi_hot(2).sum()
