"""An LSTM language model on the Trainer, with accumulation, clipping and top-k gradients.

torchrun --nproc_per_node=2 examples/language_model.py TEXT [--density 0.01]

TEXT is any text file, whose last tenth is for validation; or a folder with Penn Treebank's ptb.train.txt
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
        self.embedding = nn.Embedding(words, width)
        self.dropout = nn.Dropout(0.2)
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)
        self.head = nn.Linear(width, words)

    def forward(self, words: Tensor, hidden: tuple | None) -> tuple[Tensor, tuple]:
        features, hidden = self.lstm(self.dropout(self.embedding(words)), hidden)
        return self.head(self.dropout(features)), hidden


class NextWord(Hook):
    """A task whose hidden state carries over from batch to batch. As a hook, it is reset and checkpointed."""

    hidden: tuple | None = None

    def step(self, model: nn.Module, batch: Tensor) -> StepResult:
        batch = batch.to(next(model.parameters()).device, non_blocking=True)
        hidden = None
        if self.hidden is not None:
            hidden = tuple(state.to(batch.device) for state in self.hidden)
        logits, hidden = model(batch[:, :-1], hidden)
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


def batches_of(tokens: list[int], streams: int, length: int, rank: int, ranks: int) -> list[Tensor]:
    """Cut the text into parallel streams. Each batch continues the previous one, overlapping by a word."""
    columns = len(tokens) // (streams * ranks)
    if columns < 2:
        raise SystemExit(
            f"{len(tokens)} words are too few for {streams * ranks} streams. Lower --batch-size."
        )
    shard = torch.tensor(tokens[: columns * streams * ranks]).view(ranks, streams, columns)[rank]
    return [shard[:, start : start + length + 1] for start in range(0, columns - 1, length)]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=10)
    parser.add_argument("--length", type=int, default=35, help="words in a sequence")
    parser.add_argument("--width", type=int, default=200, help="the hidden size")
    parser.add_argument("--words", type=int, default=10_000, help="the vocabulary size")
    parser.add_argument("--accumulate", type=int, default=2, help="batches in an optimizer step")
    parser.add_argument("--lr", type=float, default=10.0)
    parser.add_argument("--clip", type=float, default=0.25, help="the maximum gradient norm")
    parser.add_argument("--density", type=float, default=0.05, help="the fraction of gradients to send")
    args = parser.parse_args()
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    splits = read_splits(args.text)
    vocabulary = Counter(splits[0]).most_common(args.words)
    token_ids = {word: number + 1 for number, (word, _) in enumerate(vocabulary)}  # 0 is any other word
    train_tokens, val_tokens = ([token_ids.get(word, 0) for word in words] for words in splits)
    train_loader = batches_of(train_tokens, args.batch_size, args.length, rank, world_size)
    val_loader = batches_of(val_tokens, args.batch_size, args.length, rank, world_size)
    torch.manual_seed(0)
    model, task = LanguageModel(len(token_ids) + 1, args.width).to(device), NextWord()
    Trainer(
        model,
        torch.optim.SGD(model.parameters(), args.lr),
        train_loader,
        val_loader,
        task=task,
        hooks=[task],
        sync=gradient_sync(density=args.density),
        schedule=lambda progress: args.lr * (1 - progress / args.epochs),
        accumulate=args.accumulate,
        clip_grad=args.clip,
    ).fit(args.epochs)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
