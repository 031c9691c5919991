"""HybridTrainPipe and HybridValPipe, driven as the legacy scripts drive them."""

import threading

import pytest
import torch
import torch.distributed as dist
from nvidia.dali import Pipeline
from nvidia.dali.plugin.pytorch import DALIClassificationIterator, LastBatchPolicy
from support import REPOSITORY, command, evaluation, launcher, on_ranks, python, saved, tiny_flags

from dali_imagenet.pipelines import HybridTrainPipe, HybridValPipe, train_loader, val_loader

pytestmark = pytest.mark.filterwarnings("ignore:Please set `reader_name`")


def legacy_loop(pipe, world_size=1, epochs=2):
    pipe.build()
    iterator = DALIClassificationIterator(pipe, size=int(pipe.epoch_size("Reader") / world_size))
    seen = []
    for _ in range(epochs):
        seen.append([(batch[0]["data"], batch[0]["label"]) for batch in iterator])
        iterator.reset()
    return seen


def test_the_legacy_loop_sees_the_trainers_batches(data):
    pipe = HybridTrainPipe(batch_size=8, num_threads=2, device_id=None, data_dir=str(data / "train"), crop=16)
    assert isinstance(pipe, Pipeline) and pipe.epoch_size("Reader") == 48
    loader = train_loader(data / "train", 8, 16)
    for epoch, batches in enumerate(legacy_loop(pipe, epochs=3)):
        for (images, labels), (expected, expected_labels, _) in zip(
            batches, loader.epoch(epoch), strict=True
        ):
            assert images.is_contiguous() and labels.shape == (8, 1)
            torch.testing.assert_close(images, expected)
            assert torch.equal(labels[:, 0], expected_labels)


@pytest.mark.parametrize("batch_size", [6, 64])
def test_batches_stay_full_when_they_do_not_divide_the_set(data, batch_size):
    first, second = legacy_loop(HybridValPipe(batch_size, 2, None, data / "val", 16, 18))
    assert second and all(images.shape == (batch_size, 3, 16, 16) for images, _ in first + second)
    expected = torch.cat([images for images, _, _ in val_loader(data / "val", 8, 16, 18)])
    torch.testing.assert_close(torch.cat([images for images, _ in first])[:26], expected)


def test_an_iterator_with_a_reader_name_scores_each_image_once(data):
    labels = []
    for rank in range(4):
        pipe = HybridValPipe(4, 1, None, data / "val", 16, 18, rank=rank, world_size=4)
        iterator = DALIClassificationIterator(
            pipe, reader_name="Reader", last_batch_policy=LastBatchPolicy.PARTIAL
        )
        labels.append([torch.cat([batch[0]["label"][:, 0] for batch in iterator]) for _ in range(3)])
    for epoch in zip(*labels, strict=True):
        assert torch.cat(epoch).bincount().tolist() == [9, 9, 8]


def _images_of_this_rank(folder):
    (batches,) = legacy_loop(HybridTrainPipe(3, 1, None, folder, 16), dist.get_world_size(), epochs=1)
    return torch.stack([images for images, _ in batches])


def test_pipes_take_their_shard_from_the_global_rank_on_two_nodes(data):
    shares = on_ranks(4, _images_of_this_rank, data / "train", per_node=2)
    expected = torch.stack([images for images, _, _ in train_loader(data / "train", 12, 16).epoch(0)])
    torch.testing.assert_close(torch.cat(shares, dim=1), expected)


@pytest.mark.slow
def test_the_example_runs_on_two_ranks_and_its_checkpoint_evaluates(data):
    done = python(*launcher(2), REPOSITORY / "examples/older_loop.py", data, 16)
    assert "epoch 2: loss" in done.stdout
    assert "module.1.backbone.conv1.weight" in saved("checkpoints/older_loop")["state_dict"]
    assert (
        command("-d", data, "-e", "--resume", "checkpoints/older_loop", "--crop-size", 16, "-c", "out") == 0
    )
    assert evaluation("out")["samples"] == 26


def test_a_run_feeds_on_the_hybrid_pipes_from_another_thread(data, monkeypatch):
    threads, run = {}, Pipeline.schedule_run

    def noting(pipe):
        threads.setdefault(type(pipe), set()).add(threading.current_thread())
        run(pipe)

    monkeypatch.setattr(Pipeline, "schedule_run", noting)
    assert command(*tiny_flags(data, "run", "--loader", "dali")) == 0
    assert threads.keys() == {HybridTrainPipe, HybridValPipe}
    assert threading.main_thread() not in set.union(*threads.values())
