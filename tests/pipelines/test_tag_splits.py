"""--val-split with tags, and runs that are resumed on them or on their combinations."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_same_training, command, csv_rows, saved, tiny_flags
from tagged import TAGS, write_pictures, write_table

from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.splits import holdout
from dali_imagenet.pipelines.splits.identity import find_change, identify
from dali_imagenet.pipelines.splits.open import IndexOptions, open_split
from dali_imagenet.pipelines.tags import Tags


def divided(monkeypatch, dense, fraction=0.2, seed=0, groups=None):
    """The images have no files, so none is a copy of another."""
    monkeypatch.setattr(holdout, "near_duplicate_groups", lambda index, *_: np.arange(len(index)))
    paths, classes = list(map(str, range(len(dense)))), list(map(str, range(dense.shape[1])))
    index = DatasetIndex.of(Path(), classes, paths, None, [0] * len(paths))
    index = index.with_tags(Tags.of(list(map(np.flatnonzero, dense))))
    return holdout.choose_held_out(index, fraction, seed, Path(), groups)


def long_tail(seed, images=600):
    """Tags with from half of the images down to one."""
    random = np.random.default_rng(seed)
    sizes = [images // 2, images // 5, 50, 20, *[5, 3, 2, 2] * 5, 1, 1]
    return np.column_stack([random.permutation(images) < size for size in sizes])


@pytest.mark.parametrize("seed", range(3))
def test_each_tag_gets_its_share_and_a_lone_one_is_trained_on(monkeypatch, seed):
    dense = long_tail(seed)
    is_held_out = divided(monkeypatch, dense, seed=seed)
    held, sizes = dense[is_held_out].sum(axis=0), dense.sum(axis=0)
    assert is_held_out.sum() == pytest.approx(120, abs=6)
    assert held[:4] / sizes[:4] == pytest.approx([0.2] * 4, abs=0.05)
    assert ((held > 0) & (held < sizes))[:-2].all() and held[-2:].tolist() == [0, 0]
    assert 0.1 < is_held_out[~dense.any(axis=1)].mean() < 0.3


@pytest.mark.parametrize("seed", range(3))
def test_groups_stay_together_and_rare_tags_reach_both_sides(monkeypatch, seed):
    dense, patients = long_tail(seed), np.arange(600) // 6
    is_held_out = divided(monkeypatch, dense, seed=seed, groups=list(map(str, patients)))
    assert not set(patients[is_held_out]) & set(patients[~is_held_out])
    assert is_held_out.mean() == pytest.approx(0.2, abs=0.03)
    is_spread = np.array([len(set(patients[column])) > 1 for column in dense.T])
    assert dense[~is_held_out].any(axis=0).all() and dense[is_held_out].any(axis=0)[is_spread].all()


def test_both_sides_get_images_even_if_every_tag_is_lone(monkeypatch):
    assert divided(monkeypatch, np.eye(5, dtype=bool)).sum() == 1


@pytest.fixture
def tagged():
    rows = [tags for tags in TAGS if tags] * 5
    write_pictures("set/train", len(rows))
    write_table("set/train.csv", "image,tags", " ".join, rows)
    return rows


def test_a_changed_tag_changes_the_identity(tagged):
    index = open_split(Path("set/train").absolute(), IndexOptions(multi_label=True))
    swapped = replace(index, tags=index.tags.translated(np.array([1, 0, 2], np.int32)))
    assert find_change(identify(index), identify(index), index) is None
    assert "labels" in find_change(identify(index), identify(swapped), swapped).description


@pytest.mark.slow
def test_a_run_records_its_split_and_resumes_with_no_flag(tagged, capsys):
    assert command(*tiny_flags("set", "run", "--val-split", 0.2, "--multi-label", "--epochs", 1)) == 0
    rows = csv_rows("run/split.csv")
    assert {row["path"]: tuple(json.loads(row["labels"])) for row in rows} == {
        f"{number}.jpg": tags for number, tags in enumerate(tagged)
    }
    assert command("-c", "run", "--resume", "run", "--epochs", 2, "--no-multi-label") == 2
    assert "began with tags" in capsys.readouterr().err
    assert command("-c", "run", "--resume", "run", "--epochs", 2) == 0
    assert csv_rows("run/split.csv") == rows


@pytest.mark.slow
def test_an_earlier_run_on_combinations_resumes_as_it_was(tagged):
    flags = ("--val-split", 0.2, "--no-multi-label", "--schedule", "step")
    assert command(*tiny_flags("set", "whole", *flags)) == 0
    assert command(*tiny_flags("set", "run", *flags, "--epochs", 1)) == 0
    checkpoint = saved("run")
    del checkpoint["settings"]["multi_label"]  # as before there was such a setting
    torch.save(checkpoint, "run/checkpoint.pth.tar")
    assert command("-c", "run", "--resume", "run", "--epochs", 2) == 0
    assert "cat night" in saved("run")["classes"]
    assert_same_training("whole", "run")


@pytest.mark.slow
def test_a_validation_set_with_one_tag_for_each_image_follows_training():
    write_pictures("set/train", 14)
    write_table("set/train.csv", "image,tags", lambda tags: f'"{list(tags)}"', TAGS * 2)
    write_pictures("set/val/dog", 2, first=50)
    assert command(*tiny_flags("set", "run", "--epochs", 1)) == 0
    assert saved("run")["data"]["validation"]["is_multi_label"]
