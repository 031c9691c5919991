"""Our training loaders beside their peers, on the CPU, with the same files and augmentation."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dali_imagenet.bench.baselines.loaders import LoaderSettings, feeding_alone, ffcv_batches, installed_peers
from dali_imagenet.bench.timer import Candidate, ratios, spread, time_interleaved, until_idle
from dali_imagenet.pipelines.decode.reader import ImageReader
from dali_imagenet.pipelines.index import DatasetIndex
from dali_imagenet.pipelines.loaders import has_dali, train_loader
from dali_imagenet.pipelines.sources.packs import PackSettings
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.pipelines.tools.pack_writer import DEFAULT_QUALITY, convert, write_packs
from dali_imagenet.utils.errors import first_line

# Faster contenders take more images in a round, or starting and stopping would be most of what is timed.
_PACK_ROUND, _FEEDING_ROUND = 4, 16


def compare_loaders(
    index: DatasetIndex, load: LoaderSettings, pack_size: int, images: int, rounds: int
) -> dict[str, Any]:
    load = load._replace(batch_size=min(load.batch_size, len(index)))
    # A round is whole epochs over the same files. Cut elsewhere, it would gain or lose prefetched batches.
    files = max(1, min(images, len(index)) // load.batch_size) * load.batch_size
    images = max(1, round(images / files)) * files
    notes = [] if has_dali() else ["DALI is not installed, so it is left out."]
    with tempfile.TemporaryDirectory() as scratch, _one_torch_thread():
        sample = index.spread_sample(files)
        if sample.extents is not None:
            sample = _as_files(sample, Path(scratch, "files"))
            notes.append("The peers cannot read a pack, so its images are first written out as files.")
        packs = _packs(sample, Path(scratch), pack_size, load.threads)
        peers = {name: _taking(images, peer(sample, load)) for name, peer in installed_peers().items()}
        peers |= _ffcv(packs["raw pack"].spread_sample(_PACK_ROUND * images), load, Path(scratch))
        peer, *others = _those_that_work(peers, notes).items()
        ours = _ours(sample, packs, load, images)
        candidates = dict([peer, *ours.items(), *others])
        throughputs = time_interleaved(
            {name: until_idle(candidate) for name, candidate in candidates.items()}, rounds
        )
    per_cpu_second = {
        name: [throughput.per_cpu_second for throughput in measured] for name, measured in throughputs.items()
    }
    return {
        "data": str(index.root),
        "dali_version": import_module("nvidia.dali").__version__ if has_dali() else None,
        "batch_size": load.batch_size,
        "crop_size": load.crop,
        "pack_size": pack_size,
        "threads": load.threads,
        "files": files,
        "rounds": rounds,
        "images_per_round": images,
        "peer": peer[0],
        "loaders": {
            name: {
                "images_per_cpu_s": spread(per_cpu_second[name]),
                "images_per_s": spread([throughput.per_second for throughput in measured]),
                "ratio": ratios(per_cpu_second[name], per_cpu_second[peer[0]]),
            }
            for name, measured in throughputs.items()
        },
        "notes": notes,
    }


def _ffcv(raw_pack: DatasetIndex, load: LoaderSettings, scratch: Path) -> dict[str, Candidate]:
    kinds = ("JPEG", "raw") if find_spec("ffcv") else ()
    return {
        f"FFCV, {kind} pack": _taking(
            len(raw_pack), ffcv_batches(raw_pack, load, scratch / f"{kind}.beton", as_jpeg=kind == "JPEG")
        )
        for kind in kinds
    }


def _those_that_work(peers: dict[str, Candidate], notes: list[str]) -> dict[str, Candidate]:
    working = {}
    for name, candidate in peers.items():
        try:
            candidate()
            working[name] = candidate
        except Exception as error:  # a peer may be half installed, or unable to read one of the files
            notes.append(f"{name} is left out, since it fails here: {first_line(error)[:200]}")
    return working


def _ours(
    sample: DatasetIndex, packs: dict[str, DatasetIndex], load: LoaderSettings, images: int
) -> dict[str, Candidate]:
    candidates = {}
    for backend in ("dali", "torch") if has_dali() else ("torch",):
        candidates[backend] = _epochs(sample.spread_sample(images), load, backend)
        for kind, pack in packs.items():
            candidates[f"{backend}, {kind}"] = _epochs(
                pack.spread_sample(_PACK_ROUND * images), load, backend
            )
    if has_dali():
        for name, source in {"feeding alone": sample, "feeding alone, JPEG pack": packs["JPEG pack"]}.items():
            candidates[name] = feeding_alone(source.spread_sample(_FEEDING_ROUND * images), load)
    return candidates


def _taking(images: int, stream: Iterator[Tensor]) -> Candidate:
    def take() -> int:
        taken = 0
        while taken < images:
            taken += len(next(stream))
        return taken

    return take


def _epochs(index: DatasetIndex, load: LoaderSettings, backend: str) -> Candidate:
    loader, epochs = (
        train_loader(index, load.batch_size, load.crop, threads=load.threads, backend=backend),
        count(),
    )
    return lambda: sum(len(images) for images, _, _ in loader.epoch(next(epochs)))


def _packs(sample: DatasetIndex, scratch: Path, size: int, threads: int) -> dict[str, DatasetIndex]:
    kinds = {"JPEG pack": PackSettings("jpeg", size, DEFAULT_QUALITY), "raw pack": PackSettings("raw", size)}
    logging.disable(logging.INFO)
    try:
        for kind, settings in kinds.items():
            write_packs({scratch / kind: sample}, settings, threads)
    finally:
        logging.disable(logging.NOTSET)
    return {kind: open_index(scratch / kind) for kind in kinds}


def _as_files(sample: DatasetIndex, folder: Path) -> DatasetIndex:
    folder.mkdir()
    reader, names = ImageReader(sample), [f"{image_id}.jpg" for image_id in range(len(sample))]
    for image_id, name in enumerate(names):
        (folder / name).write_bytes(convert(reader, image_id, PackSettings()).content)
    return DatasetIndex.of(folder, sample.classes, names, sample.sizes, sample.labels.tolist())


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """As in a DataLoader's worker. Idle OpenMP threads spin, which would count against the peers."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
