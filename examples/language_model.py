"""An LSTM language model on the Trainer, with accumulation, clipping and top-k gradients.

torchrun --nproc_per_node=2 examples/language_model.py TEXT [--density 0.01]

TEXT is any text file, of which the last tenth validates; or a folder with Penn Treebank's ptb.train.txt
and ptb.valid.txt, or train.txt and valid.txt.
"""

import argparse
import math
import os
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dali_imagenet import Hook, StepResult, Trainer, gradient_sync


class LanguageModel(nn.Module):
    def __init__(self, words: int, width: int) -> None:
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(words, width), nn.Dropout(0.2)
        self.lstm, self.head = nn.LSTM(width, width, 2, batch_first=True), nn.Linear(width, words)

    def forward(self, words: Tensor, hidden: tuple | None) -> tuple[Tensor, tuple]:
        features, hidden = self.lstm(self.dropout(self.embedding(words)), hidden)
        return self.head(self.dropout(features)), hidden


class NextWord(Hook):
    """A task whose hidden state goes on from batch to batch. As a hook, it is reset and checkpointed."""

    hidden: tuple | None = None

    def step(self, model: nn.Module, batch: Tensor) -> StepResult:
        batch = batch.to(next(model.parameters()).device, non_blocking=True)
        carried = self.hidden and tuple(state.to(batch.device) for state in self.hidden)
        logits, hidden = model(batch[:, :-1], carried)
        self.hidden = tuple(state.detach() for state in hidden)
        targets = batch[:, 1:].flatten()
        return StepResult(nn.functional.cross_entropy(logits.flatten(0, 1), targets), len(targets))

    def on_phase_start(self, trainer: Trainer, phase: object) -> None:
        self.hidden = None

    def on_epoch_end(self, trainer: Trainer, record: dict) -> None:
        if trainer.world.rank == 0:
            train, val = math.exp(record["train_loss"]), math.exp(record["val_loss"])
            print(f"epoch {record['epoch']}: perplexity {train:.2f} in training, {val:.2f} in validation")

    def state_dict(self) -> dict:
        return {"hidden": self.hidden}

    def load_state_dict(self, state: dict) -> None:
        self.hidden = state["hidden"]


def read_words(path: Path) -> list[str]:
    lines = path.read_text("utf-8-sig", errors="replace").splitlines()
    return [word for line in lines for word in [*line.split(), "<eos>"]]


def read_splits(source: Path) -> list[list[str]]:
    if source.is_file():
        words = read_words(source)
        return [words[: len(words) * 9 // 10], words[len(words) * 9 // 10 :]]
    prefix = "ptb." if (source / "ptb.train.txt").exists() else ""
    paths = [source / f"{prefix}{name}.txt" for name in ("train", "valid")]
    if not all(path.is_file() for path in paths):
        raise SystemExit(f"{source} is neither a text file nor a folder with train.txt and valid.txt.")
    return list(map(read_words, paths))


def batches_of(numbers: list[int], streams: int, length: int, rank: int, ranks: int) -> list[Tensor]:
    """The text is cut into streams. Each batch continues those of the last, and overlaps it by a word."""
    columns = len(numbers) // (streams * ranks)
    if columns < 2:
        raise SystemExit(
            f"{len(numbers)} words are too few for {streams * ranks} streams. Lower --batch-size."
        )
    own = torch.tensor(numbers[: columns * streams * ranks]).view(ranks, streams, columns)[rank]
    return [own[:, start : start + length + 1] for start in range(0, columns - 1, length)]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    counts = {"epochs": 6, "batch-size": 10, "length": 35, "width": 200, "words": 10_000, "accumulate": 2}
    for name, default in {**counts, "lr": 10.0, "clip": 0.25, "density": 0.05}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    given = parser.parse_args()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    splits = read_splits(given.text)
    number_of = {word: n + 1 for n, (word, _) in enumerate(Counter(splits[0]).most_common(given.words))}
    loaders = [
        batches_of([number_of.get(word, 0) for word in words], given.batch_size, given.length, *place)
        for words in splits
    ]
    torch.manual_seed(0)
    model, task = LanguageModel(len(number_of) + 1, given.width).to(device), NextWord()
    Trainer(
        model,
        torch.optim.SGD(model.parameters(), given.lr),
        *loaders,
        task=task,
        hooks=[task],
        sync=gradient_sync(density=given.density),
        schedule=lambda progress: given.lr * (1 - progress / given.epochs),
        accumulate=given.accumulate,
        clip_grad=given.clip,
    ).fit(given.epochs)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
