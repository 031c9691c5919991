"""Tables beside the labels: those that change nothing, and those that keep test images out of training."""

from pathlib import Path

import pytest
from downloads import class_folders, pictures, table

from dali_imagenet.pipelines.sources.dataset_splits import locate_split, only_split
from dali_imagenet.pipelines.splits.open import IndexOptions, open_split
from dali_imagenet.utils import UserError

ABC = ["a", "b", "c"]
IN_FOLDERS = [f"{name}/{n}.jpg" for n in range(4) for name in ABC]


def read(name=None, role="train", **flags):
    """The split of --train-split or -v. With no name, the one that --val-split divides."""
    dataset = Path("set").absolute()
    options = IndexOptions(role=role, dataset=dataset, **flags)
    if name:
        return open_split(locate_split(dataset, name, role, options.reading), options)
    return open_split(only_split(dataset, "train", options.reading), options)


def result(index):
    return sorted(map(index.path, range(len(index)))), list(index.classes)


def first(count, start=0):
    return sorted(f"images/{n}.jpg" for n in range(start, start + count))


def flat(name, header, row, count=12):
    pictures(*first(count))
    table(name, header, *(f"{n}.jpg,{row(n)}" for n in range(count)))


@pytest.mark.parametrize(
    ("name", "header", "row", "count"),
    [
        ("train_boxes.csv", "file,x1,y1,x2,y2", "{odd},1,5,5", 5),
        ("train_boxes.csv", "file,x1,y1,x2,y2", "{odd},1,5,5", 9),
        ("train_errors.csv", "path,label,predicted", "a,b", 4),
        ("train_review.csv", "path,label,reviewer", "{name},r{odd}", 9),
        ("patients.csv", "file,patient,sex,smoker", "p{n},{odd},{odd}", 12),
        ("meta.csv", "file,subset", "s{odd}", 12),
    ],
)
def test_a_side_table_leaves_the_class_folders(name, header, row, count):
    class_folders("train", ABC)
    files = enumerate(IN_FOLDERS[:count])
    table(name, header, *(f"{file},{row.format(n=n, odd=n % 2, name=file[0])}" for n, file in files))
    assert result(read()) == (sorted(IN_FOLDERS), ABC)


@pytest.mark.parametrize("header", ["file,patient,outcome", "file,folder name,diagnosis"])
def test_a_table_that_may_have_the_labels_is_no_side_table(header):
    class_folders(".", ["anna", "ben"])
    is_patient = "patient" in header
    rows = (f"{who}/{n}.jpg,{who if is_patient else ''},{n % 2}" for who in ("anna", "ben") for n in range(4))
    table("study.csv", header, *rows)
    with pytest.raises(UserError, match="can be read in 2 ways"):
        read()


@pytest.mark.parametrize("heading", ["source", "number", "subset"])
def test_the_only_column_of_a_list_is_the_label(heading):
    flat("train.csv", f"file,{heading}", lambda n: ABC[n % 3])
    assert result(read()) == (first(12), ABC)


@pytest.mark.parametrize(
    ("heading", "values"),
    [
        ("set", ["train", "train", "test", "extra"]),
        ("group", ["train", "training", "test", "extra"]),
        ("split_name", ["train", "train", "test_seen", "test_unseen"]),
        ("Usage", ["Training", "Training", "PublicTest", "PrivateTest"]),
        ("split", ["train_val", "train_val", "test", "test"]),
        ("test", "0011"),
        ("is_test", "nnyy"),
        ("is_train", "YYNN"),
        ("is_valid,is_test", ["0,0", "0,0", "1,0", "0,1"]),
    ],
)
def test_a_split_column_keeps_other_rows_out_of_training(heading, values):
    flat("data.csv", f"image,label,{heading}", lambda n: f"{ABC[n % 3]},{values[n // 3]}")
    assert result(read()) == (first(6), ABC)


def test_a_column_of_trains_is_a_class():
    flat("data.csv", "image,bus,car,train", lambda n: ",".join(str(int(n % 3 == k)) for k in range(3)))
    assert result(read()) == (first(12), ["bus", "car", "train"])


@pytest.mark.parametrize(("value", "problem"), [("trian", "is in the split 'trian'"), ("", "has no split")])
def test_a_row_in_no_split_is_refused(value, problem):
    flat(
        "labels.csv", "image,label,split", lambda n: f"{ABC[n % 3]},{['train', 'val'][n % 2] if n else value}"
    )
    with pytest.raises(UserError, match=f"line 2: 0.jpg {problem}"):
        read("train")


def test_a_split_column_does_not_hide_a_wrong_encoding():
    flat("labels.csv", "image,label,split", lambda n: f"{ABC[n % 3]},{['train', 'val'][n // 6]}")
    path = Path("set/labels.csv")
    path.write_bytes(path.read_text().replace(",c,", ",café,").encode("cp1252"))
    with pytest.raises(UserError, match="--text-encoding"):
        read("train")
    assert result(read("train", text_encoding="cp1252")) == (first(6), ["a", "b", "café"])


def test_a_command_that_takes_one_split_is_told_its_path():
    flat("labels.csv", "image,label,split", lambda n: f"{ABC[n % 3]},{['train', 'val', 'test'][n // 4]}")
    with pytest.raises(UserError, match=r"Name one split, such as set/val\.$"):
        open_split(Path("set"), IndexOptions())
    assert result(open_split(Path("set/val"), IndexOptions()))[0] == first(4, 4)


def test_the_splits_may_have_a_table_of_their_own():
    flat("labels.csv", "image,label", lambda n: ABC[n % 3])
    flat("splits.csv", "image,split", lambda n: ["train", "val", "test"][n // 4])
    assert result(read()) == (first(4), ABC)
    assert result(read("val", "val")) == (first(4, 4), ABC)
    flat("labels.csv", "image,label", lambda n: "xy"[n % 2])
    assert result(read()) == (first(4), ["x", "y"])


def test_celeba():
    flat("list_attr_celeba.csv", "image_id,Bald,Male", lambda n: f"{1 - 2 * (n % 2)},{1 if n % 3 else -1}")
    flat("list_eval_partition.csv", "image_id,partition", lambda n: n // 4)
    table("identity_CelebA.txt", *(f"{n}.jpg {n % 3}" for n in range(12)))
    with pytest.raises(UserError, match="--train-split 0 -v 1"):
        read(label_column="Male")
    assert list(map(read("0").classes_of, range(4))) == [("Bald",), ("Male",), ("Bald", "Male"), ()]
    index = read("0", label_column="Male")
    assert result(index) == (first(4), ["0", "1"]) and index.labels.tolist() == [0, 0, 1, 1]
    assert result(read("0", label_column="2")) == (first(4), ["0", "1", "2"])
    with pytest.raises(UserError, match="has no column 'Young'"):
        read("list_attr_celeba.csv", label_column="Young")


def test_a_list_for_training_and_validation_takes_its_labels_from_the_table_of_all_images():
    flat("Data_Entry.csv", "Image Index,Finding Labels", lambda n: ABC[n % 3])
    table("train_val_list.txt", *(f"{n}.jpg" for n in range(9)))
    table("test_list.txt", *(f"{n}.jpg" for n in range(9, 12)))
    assert result(read()) == (first(9), ABC)


@pytest.mark.parametrize("names", [("validation_list", "testing_list"), ("val", "test")])
def test_without_a_training_list_the_other_lists_are_left_out(names):
    class_folders(".", ABC)
    for name, files in zip(names, (IN_FOLDERS[:3], IN_FOLDERS[3:6]), strict=True):
        table(f"{name}.txt", *files)
    assert result(read()) == (sorted(IN_FOLDERS[6:]), ABC)
    assert len(read(labels_from="folders")) == 12


@pytest.mark.parametrize("folder", ["ImageNet_LT", "train_test_split/classification"])
def test_lists_are_found_in_a_folder_of_any_name(folder):
    class_folders("train", ABC)
    table(f"{folder}/LT_train.txt", *(f"train/{file} {ABC.index(file[0])}" for file in IN_FOLDERS[:7]))
    with pytest.raises(UserError, match="can be read in 2 ways"):
        read("train")
    assert len(read("train", labels_from="file")) == 7


def test_validate_is_a_name_for_validation():
    class_folders("images", ABC)
    table("labels/validate1.txt", *IN_FOLDERS[:3])
    assert len(read("val", "val")) == 3


@pytest.mark.parametrize(
    "labels",
    [["No Finding", "Mass", "Mass|Edema"], ["rust", "scab", "rust scab"], ["x y", "x z", "y z", "x y z"]],
)
def test_several_labels_in_a_cell_are_refused(labels):
    flat("train.csv", "image,tags", lambda n: labels[n % len(labels)])
    with pytest.raises(UserError, match=r"(?s)--multi-label.*--no-multi-label"):
        read()


def test_a_class_may_have_another_in_its_name():
    labels = ["tiger", "tiger cat", "tiger shark"]
    flat("train.csv", "image,labels", lambda n: labels[n % 3])
    assert list(read().classes) == labels
