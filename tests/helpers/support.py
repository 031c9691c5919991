"""Tiny models, tiny datasets, and ways to run commands and ranks."""

import csv
import gc
import io
import json
import multiprocessing
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torchvision.transforms import functional

from dali_imagenet import Hook, Trainer
from dali_imagenet.cli.main import main
from dali_imagenet.models import register_model
from dali_imagenet.utils.preprocessing import IMAGENET_MEAN, IMAGENET_STD

REPOSITORY = Path(__file__).resolve().parents[2]
FIXTURES, HELPERS = REPOSITORY / "tests/fixtures", REPOSITORY / "tests/helpers"
SCRIPT = REPOSITORY / "train_imagenet.py"
PRECISIONS = ["fp32", "fp16", "amp", "bf16"]


def _tiny(num_classes, *middle):
    head = [nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, num_classes)]
    return nn.Sequential(nn.Conv2d(3, 8, 3, stride=2), *middle, *head)


@register_model
def tiny(num_classes=3):
    return _tiny(num_classes, nn.BatchNorm2d(8), nn.Dropout(0.1))


@register_model("tiny_plain")
def tiny_plain(num_classes=3):
    """No BatchNorm and no dropout, so that how a batch is split cannot matter."""
    return _tiny(num_classes, nn.ReLU(), nn.Conv2d(8, 8, 3))


def trainer_of(factory=tiny, sizes=(8, 8, 8), **options):
    torch.manual_seed(0)
    model = factory().to(memory_format=torch.channels_last)
    batches = [(torch.randn(size, 3, 16, 16), torch.randint(3, (size,))) for size in sizes]
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.01, fused=True)
    return Trainer(model, optimizer, batches, batches, **options)


def write_split(folder, counts, seed=0):
    random = np.random.default_rng(seed)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            coarse = random.integers(0, 150, (6, 6, 3))
            coarse[..., {"red": 0, "green": 1}.get(name, 2)] += 100
            size = tuple(random.integers(40, 90, 2).tolist())
            image = Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)
            image.save(folder / name / f"{number}.jpg", quality=95)
    return folder


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


class MakesAFolder:
    """Unpickling this creates the folder `made`, which shows that a file's code was run."""

    def __reduce__(self):
        return os.mkdir, ("made",)


def pillow_input(image):
    return functional.normalize(functional.to_tensor(image), IMAGENET_MEAN, IMAGENET_STD)


def pixel_distance(first, second):
    """The mean absolute difference of two normalized images, in uint8 pixel values."""
    difference = first.float().cpu() - second.float().cpu()
    return (difference * 255 * torch.tensor(IMAGENET_STD)[:, None, None]).abs().mean().item()


def concatenated(batches):
    return [torch.cat(column) for column in zip(*batches, strict=True)]


def command(*arguments):
    """`dali-imagenet train ...` in this process. Returns the exit status."""
    return main(["train", *map(str, arguments)])


def data_command(*arguments):
    return main(["data", *map(str, arguments)])


def evaluate(*arguments):
    """`dali-imagenet evaluate ...` in this process. Returns the exit status."""
    return main(["evaluate", *map(str, arguments)])


def evaluated(*arguments):
    """The content of the results.json that `dali-imagenet evaluate ...` writes."""
    assert evaluate(*arguments) == 0
    return json.loads(Path("results.json").read_text())


def predicted(capsys, *arguments):
    """The entries that `dali-imagenet predict ... --json` prints."""
    capsys.readouterr()
    assert main(["predict", *map(str, arguments), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def tiny_flags(data, folder, *more):
    """Flags for a two-epoch run of the tiny model. Flags in `more` override them."""
    return ["-d", data, "-c", folder, "-a", "tiny", "--crop-size", 16, "-b", 8, "--epochs", 2, *more]


def python(*arguments, check=True, timeout=900, **environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def without_network():
    """The prefix that runs a command with loopback alone, for libraries that would call out."""
    import pytest

    flag = "-n" if os.geteuid() == 0 else "-rn"
    prefix = ["unshare", flag, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare and iproute2, for a network namespace")
    return prefix


def launcher(ranks, module="torch.distributed.run"):
    return [
        "-m",
        module,
        f"--nproc_per_node={ranks}",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def evaluation(folder):
    """The scores in evaluation.json."""
    content = json.loads((Path(folder) / "evaluation.json").read_text())
    return {name: value for name, value in content.items() if name not in ("model", "set")}


def log_text(folder):
    return Path(folder, "log.txt").read_text()


def csv_rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def saved(folder, name="checkpoint.pth.tar"):
    return torch.load(Path(folder) / name, weights_only=True)


def saved_step(ranks, folder):
    """The step of the folder's checkpoint if that many ranks saved it, or else 0."""
    latest = saved(folder) if Path(folder, "checkpoint.pth.tar").exists() else {"ranks": {}}
    return latest["step"] if len(latest["ranks"]) == ranks else 0


def assert_same_training(first, second):
    assert Path(first, "log.txt").read_text() == Path(second, "log.txt").read_text()
    for name in ("checkpoint.pth.tar", "model_best.pth.tar"):
        files = saved(first, name), saved(second, name)
        torch.testing.assert_close(*(file["state_dict"] for file in files), rtol=0, atol=0)
        torch.testing.assert_close(*(file["optimizer"]["state"] for file in files), rtol=0, atol=0)
        assert files[0]["precision"] == files[1]["precision"]


@contextmanager
def after_each_step(action):
    """Calls `action(trainer, phase)` after each step, from a hook before the run's own.

    Unlike a hook that is passed to the run, it does not count as the user's code, which would change the run.
    """

    class Watcher(Hook):
        def on_step(self, trainer, phase):
            action(trainer, phase)

    def watched(method):
        def call(trainer, *arguments, **options):
            trainer.hooks.insert(0, watcher := Watcher())
            try:
                return method(trainer, *arguments, **options)
            finally:
                trainer.hooks.remove(watcher)

        return call

    with mock.patch.multiple(
        Trainer, train_epoch=watched(Trainer.train_epoch), validate=watched(Trainer.validate)
    ):
        yield


def signalled(number, step, *arguments, rank=0, phase_name="train"):
    """Runs `command(*arguments)`, and sends the signal `number` to `rank` at the given step."""

    def send(trainer, phase):
        is_first = phase_name == "train" or phase.batches_done == 1
        if (trainer.world.rank, trainer.step, phase.name) == (rank, step, phase_name) and is_first:
            os.kill(os.getpid(), number)

    with after_each_step(send):
        return command(*arguments)


def wait_until(condition, *processes, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline and all(process.poll() is None for process in processes)
        time.sleep(0.05)


def snapshot(folder):
    """The content of every file under the folder, by path."""
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


# Ranks are real processes, forked from a server that has done the slow imports once.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["dali_imagenet.job", "nvidia.dali.plugin.pytorch", "matplotlib.figure", "numba", "timm", "pytest"]
)


def run_ranks(count, function, *arguments, join_group=True, per_node=None, meanwhile=None):
    """Runs `function` on `count` ranks. Returns lists of their exit statuses, results and standard errors.

    Unlike a launcher, it does not end the other ranks when one fails, so a rank that hangs fails the test.
    `meanwhile` is called with the running processes.
    """
    shared = {
        **os.environ,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(count),
    }
    with tempfile.TemporaryDirectory() as temporary:
        stems = [Path(temporary, str(rank)) for rank in range(count)]
        ranks = []
        for rank, stem in enumerate(stems):
            environment = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank % (per_node or count))}
            ranks.append(
                _PROCESSES.Process(target=_rank, args=(environment, stem, join_group, function, arguments))
            )
            ranks[-1].start()
        deadline = time.monotonic() + 180
        if meanwhile:
            meanwhile(ranks)
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        hung = [rank for rank, process in enumerate(ranks) if process.is_alive()]
        for process in ranks:
            process.kill()
        errors = [stem.with_suffix(".err").read_text() for stem in stems]
        assert not hung, f"ranks {hung} hang: {errors}"
        results = [pickle.loads(stem.read_bytes()) if stem.exists() else None for stem in stems]
    return [process.exitcode for process in ranks], results, errors


def on_ranks(count, function, *arguments, **options):
    """Each rank's result of `function`, called inside a gloo process group."""
    statuses, results, errors = run_ranks(count, function, *arguments, **options)
    assert statuses == [0] * count, "\n".join(errors)
    return results


def command_on_ranks(count, *arguments, function=command, **options):
    """`dali-imagenet train ...` on each rank. Returns the exit statuses and all of standard error."""
    statuses, results, errors = run_ranks(count, function, *arguments, join_group=False, **options)
    return [status or result for status, result in zip(statuses, results, strict=True)], "".join(errors)


def train_on_ranks(count, *arguments, **options):
    statuses, errors = command_on_ranks(count, *arguments, **options)
    assert statuses == [0] * count, errors
    return errors


def _rank(environment, stem, join_group, function, arguments):
    gc.freeze()  # a collection would copy the pages that this process shares with the server
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(stem.with_suffix(".err"), os.O_WRONLY | os.O_CREAT), 2)
    torch.set_num_threads(1)
    if join_group:
        dist.init_process_group("gloo")
    stem.write_bytes(pickle.dumps(function(*arguments)))
    if join_group:
        dist.barrier()
        dist.destroy_process_group()
