"""Parsing label files as people and spreadsheets save them."""

import csv
import io
import random
from pathlib import Path

import pytest

from dali_imagenet.pipelines.sources.label_columns import checked_labels, label_columns
from dali_imagenet.pipelines.sources.label_file import FileFinder
from dali_imagenet.pipelines.sources.label_table import read_table
from dali_imagenet.utils import UserError

STEMS = ["a", "my photo ", "x,y", "x;y", "猫", "café", "it's", "v1.2_", "", "#", 'q"r', "a.jpg.b"]
LABELS = [["0", "1", "12"], ["cat", "sea lion", "tench, Tinca", "собака", "a;b"], ["n01440764", "n02102040"]]


def read(content, files=("a.jpg", "b.jpg", "1.jpg", "2.jpg"), name="val.csv"):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    finder = FileFinder(files, "val/")
    table = read_table(Path(name), finder.names_image)
    columns = label_columns(table, None)
    if len(columns) != 1:
        raise UserError(
            f"{name} has {len(columns)} label columns: {' '.join(column.name for column in columns)}"
        )
    labels = checked_labels(table, columns[0])
    return [(*finder.find(file), label) for file, label in zip(table.files, labels, strict=True)]


def random_table(rng):
    """The truth, and one of the ways in which someone might have saved it."""
    labels, folder = rng.choice(LABELS), rng.choice(["", "sub dir/"])
    truth = [
        (
            f"{folder}{rng.choice(STEMS)}{number}{rng.choice(['.jpg', '.JPEG', '.png'])}",
            rng.choice(labels),
        )
        for number in range(100, 100 + rng.randint(1, 12))
    ]
    prefix = rng.choice(["", "./", "val/", "/old/home/set/val/", "C:/data/val/"])
    slash, delimiter = rng.choice("/\\"), rng.choice([",", ";", "\t", "|", " "])
    rows = [[(prefix + file).replace("/", slash), label] for file, label in truth]
    text = io.StringIO()
    if delimiter == " ":
        rows = [[rng.choice([" ", "  ", "\t"]).join(row)] for row in rows]
        lines = [row[0] for row in rows]
    else:
        if rng.random() < 0.3:
            rows = [[file.rpartition(".")[0], label] for file, label in rows]
        has_header, order = rng.random() < 0.7, rng.choice([1, -1])
        header = [rng.choice(["file", "Image Name", "ImageId", "bild"]), rng.choice(["label", "Class"])]
        rows = [row[::order] for row in [header] * has_header + rows]
        if has_header and rng.random() < 0.4:  # as pandas writes it
            rows = [[str(n) if n else "", *row, "note"] for n, row in enumerate(rows)]
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        padding = [""] * rng.randint(0, 2)
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(row + padding for row in rows)
        lines = text.getvalue().splitlines()
        lines[:0] = rng.choice([[], [f"sep={delimiter}"], ["Labels of 2024" + delimiter * 2, ""]])
    for _ in range(rng.randint(0, 3)):
        lines.insert(rng.randint(0, len(lines)), rng.choice(["", "  ", delimiter * 2]))
    newline = rng.choice(["\n", "\r\n", "\r"])
    return truth, (newline.join(lines) + rng.choice(["", newline])).encode(
        rng.choice(["utf-8", "utf-8-sig", "utf-16"])
    )


@pytest.mark.parametrize("seed", range(10))
def test_a_table_is_read_correctly_however_it_was_saved(seed):
    rng = random.Random(seed)
    for _ in range(300):
        truth, content = random_table(rng)
        assert read(content, [file for file, _ in truth]) == truth, content


@pytest.mark.slow
def test_damaged_tables_give_rows_or_a_plain_message():
    rng, outcomes = random.Random(0), set()
    for _ in range(3000):
        truth, content = random_table(rng)
        place = rng.randrange(len(content))
        damaged = (
            content[:place]
            + rng.choice([b"", b'"', b",", b"\n", b"\0", b"\xff"])
            + content[place + rng.randint(0, 9) :]
        )
        try:
            outcomes.add(bool(read(damaged, [file for file, _ in truth])))
        except UserError as error:
            assert "val.csv" in str(error)
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("label,id\n1,2\n2,1\n", [("2.jpg", "1"), ("1.jpg", "2")]),
        ("9,cat\n1,dog\n", [("cat",), ("1.jpg", "dog")]),  # the first image is missing, and is no header
        ("id,label\ngone,cat\na,dog\n", [("cat",), ("a.jpg", "dog")]),
        ("a.jpg,sea\xa0lion\n", [("a.jpg", "sea lion")]),
        ("image,breed\na,pug\n", [("a.jpg", "pug")]),
        ("path,class_id,class_name\na.jpg,0,cat\nb.jpg,1,dog", [("a.jpg", "cat"), ("b.jpg", "dog")]),
        ("file,label\na.jpg,cat\nfile,label\n# checked\nb.jpg,dog", [("a.jpg", "cat"), ("b.jpg", "dog")]),
        ("# file label\na.jpg 0\n", [("a.jpg", "0")]),
        ('file,label,note\na.jpg,cat,"two\nlines"\n', [("a.jpg", "cat")]),
        ("train/a.jpg,cat\n", [("cat",)]),  # the other split's file is not this one
    ],
)
def test_particular_tables(text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.jpg,cat\nb.jpg,\n", "line 2: b.jpg has no label"),
        ("a.jpg,\nb.jpg,cat\n", "line 1: a.jpg has no label"),
        ("a.jpg,cat\nb.jpg,#N/A\n", "line 2: b.jpg has no label"),
        ("a.jpg,cat\n,dog\n", "line 2: .* no file"),
        ("file,label\na.jpg,tench, Tinca\n", "line 2: it has more than 2 cells"),
        ("a.jpg 3 4\n", "2 label columns: 2 3"),
        ("a.jpg,1,0\nb.jpg,0,1\n", "2 label columns: 2 3"),
        ("file,cat,dog\na.jpg,2,0\nb.jpg,2,5\n1.jpg,3,5\n", "2 label columns: cat dog"),
        ("file,class,target\na.jpg,x,1\nb.jpg,x,2\n", "2 label columns: class target"),
        ('a.jpg,"cat\nb.jpg,dog\n', "never closed"),
        ('file,label,note\na.jpg,cat,"so\nb.jpg,dog,\n', "never closed"),
        (
            "a.jpg,1\n" * 4 + "b.jpg,#DIV/0!",
            "line 5: the label is '#DIV/0!', but the others are whole numbers",
        ),
        ("", "No line"),
    ],
)
def test_ambiguous_tables_are_refused(text, message):
    with pytest.raises(UserError, match=message):
        read(text)
