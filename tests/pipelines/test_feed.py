"""The feed reads by the batch: the same bytes as one by one, with next to no Python for an image."""

import ctypes
import signal
from collections import defaultdict
from pathlib import Path

import layouts
import numpy as np
import pytest
import torch
import xxhash
from calls import calls_per_image
from PIL import Image
from support import assert_same_training, command, data_command, encoded, saved, signalled, tiny_flags

from dali_imagenet.bench.baselines.loaders import LoaderSettings, feeding_alone
from dali_imagenet.pipelines.bad_files import BadSampleTracker
from dali_imagenet.pipelines.checks import best_share
from dali_imagenet.pipelines.decode import bulk_read
from dali_imagenet.pipelines.decode.batches import BatchReader
from dali_imagenet.pipelines.decode.bulk_headers import JPEG, OTHER, PNG, identify_each
from dali_imagenet.pipelines.decode.formats import intact_jpeg_size
from dali_imagenet.pipelines.decode.reader import ImageReader
from dali_imagenet.pipelines.executor import OutputSpec
from dali_imagenet.pipelines.sampler import TrainPlan, TrainShard
from dali_imagenet.pipelines.splits.open import open_index
from dali_imagenet.pipelines.torch_backend.cuda import DeviceImages
from dali_imagenet.pipelines.torch_backend.executor import TorchExecutor

SOURCES = ["folders", "lossless pack", "raw pack", "tars", "parquet", "tfrecord", "recordio"]


@pytest.fixture(scope="module")
def sources(data, tmp_path_factory):
    """The same dataset in each format."""
    root = tmp_path_factory.mktemp("sources")
    assert data_command("pack", data, root / "lossless pack") == 0
    assert data_command("pack", data, root / "raw pack", "--encoding", "raw") == 0
    layouts.webdataset_names(data, root / "tars")
    layouts.parquet(data, root / "parquet")
    layouts.tfrecord_classic(data, root / "tfrecord")
    layouts.recordio(data, root / "recordio")
    return {name: root / name for name in SOURCES} | {"folders": data}


@pytest.mark.parametrize("source", SOURCES)
def test_a_batch_has_the_bytes_of_its_images_without_reading_them_one_by_one(sources, source, monkeypatch):
    index = open_index(sources[source] / "train")
    ids, reader = np.random.default_rng(0).integers(len(index), size=100), BatchReader(index, threads=8)
    expected = [bytes(ImageReader(index).read(image_id)) for image_id in ids]
    assert list(map(bytes, reader.read(ids).contents)) == expected  # this opens a pack's files
    monkeypatch.setattr(ImageReader, "read_with_table", None)
    assert list(map(bytes, reader.read(ids).contents)) == expected


def test_an_image_may_be_far_larger_than_those_before_it():
    Path("split/a").mkdir(parents=True)
    noise = np.random.default_rng(0).integers(256, size=(900, 900, 3), dtype=np.uint8)
    for number, side in enumerate([8, 8, 900, 8, 500]):
        Image.fromarray(noise[:side, :side]).save(f"split/a/{number}.bmp")
    reader = BatchReader(open_index("split"), threads=1)
    for ids in ([0, 1], [0, 1, 2, 3, 4], [3], [2, 2]):
        contents = reader.read(np.array(ids)).contents
        assert list(map(bytes, contents)) == [Path(f"split/a/{number}.bmp").read_bytes() for number in ids]


def kind_of(content, size):
    kinds, spans = np.zeros(1, np.uint8), np.array([[0, len(content), len(content)]])
    identify_each(np.frombuffer(bytearray(content), np.uint8), spans, np.array([size], np.int32), kinds)
    return kinds[0]


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"comment": b"\xff\xc0\xff\xda"}])
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_the_compiled_header_check_agrees_with_the_indexs_on_damaged_jpegs(mode, options):
    content = encoded(Image.new(mode, (20, 12)), **options)
    variants = [content, *(content[:end] + b"\xff\xd9" for end in range(len(content)))]
    for place in range(len(content)):
        variants += [content[:place] + bytes([byte]) + content[place + 1 :] for byte in (0, 0xC2, 0xDA)]
    for variant in variants:
        assert (kind_of(variant, (20, 12)) == JPEG) == (intact_jpeg_size(variant, variant) == (20, 12))


def test_a_png_must_have_the_indexed_size_too():
    content = encoded(Image.new("RGB", (300, 12)), "PNG")
    assert [kind_of(content, size) for size in ((300, 12), (12, 300))] == [PNG, OTHER]


def test_checksums_are_right_if_xxhash_exports_no_c_function(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda path: object())
    function = ctypes.cast(bulk_read._xxh3_address(), type(bulk_read._xxh3_with_the_gil))
    assert function(b"pixels", 6, 2**63) == xxhash.xxh3_64_intdigest(b"pixels", 2**63)


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("source", ["folders", "lossless pack", "tars"])
def test_feeding_dali_takes_at_most_five_python_calls_for_an_image(sources, source, threads):
    pytest.importorskip("nvidia.dali")
    index = open_index(sources[source] / "train").spread_sample(16 * 256)
    assert calls_per_image(lambda: feeding_alone(index, LoaderSettings(256, 16, threads))) <= 5


@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize("source", ["folders", "lossless pack"])
def test_feeding_nvjpeg_takes_at_most_five_python_calls_for_an_image(sources, source, threads, monkeypatch):
    """All of the torch loader's host code runs. The decoder and the two kernels do nothing."""
    resize = pytest.importorskip("dali_imagenet.pipelines.kernels.resize")
    pixels = torch.empty(3, 99, 99, dtype=torch.uint8)
    monkeypatch.setattr(torch.ops.image, "decode_jpegs_cuda", lambda jpegs, *_: [pixels] * len(jpegs))
    for kernel in ("_blend_rows", "_blend_columns"):
        monkeypatch.setattr(resize, kernel, defaultdict(lambda: lambda *_: None))
    plan = TrainPlan(open_index(sources[source] / "train").spread_sample(16 * 256))

    def make_epoch():
        executor = TorchExecutor(
            plan, BadSampleTracker(plan, 0), OutputSpec(16), torch.device("cpu"), threads, True, True
        )
        images = DeviceImages(plan.index, OutputSpec(16), torch.device("cuda"), threads, True, triton=True)
        executor._make = lambda samples: (images.batch(samples, images.read(samples)), pixels, samples.ids)
        return lambda: sum(len(ids) for _, _, ids in executor.run(0, TrainShard(16 * 256, 256).batches()))

    assert calls_per_image(make_epoch) <= 5


@pytest.mark.slow
@pytest.mark.parametrize("source", SOURCES)
def test_a_run_resumes_exactly_from_each_source(sources, source, backend):
    def flags(folder, threads):
        more = ["--loader", backend, "--epochs", 1, "-j", threads]
        return tiny_flags(sources[source], folder, *more, "-b", 16)

    assert command(*flags("whole", 1)) == 0
    signalled(signal.SIGTERM, 1, *flags("parts", 4))
    assert saved("parts")["step"] < saved("whole")["step"]
    assert command(*flags("parts", 3), "--resume", "auto") == 0
    assert_same_training("whole", "parts")


def test_the_hardware_decoder_gets_the_largest_share_that_is_as_fast_as_any():
    assert best_share([(0.0, 5000), (0.65, 9000), (0.9, 8900), (0.99, 7000)]) == 0.9
    assert best_share([(0.0, 9000), (0.65, 6000), (0.99, 4000)]) == 0.0
