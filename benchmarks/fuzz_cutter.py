"""Give the JPEG cutter damaged files, tables and regions, with Numba's bounds checks on.

python benchmarks/fuzz_cutter.py CASES [JPEG ...]

An access out of bounds ends it with an IndexError. Compiling takes about a minute.
"""

import io
import os
import sys
import tempfile
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image


def drawn_jpegs(random: np.random.Generator) -> list[bytes]:
    files = []
    for subsampling, optimize, restarts, mode in product(range(3), (False, True), (0, 1), ("RGB", "L")):
        noise = Image.fromarray(random.integers(0, 256, (*random.integers(1, 70, 2), 3), np.uint8))
        file, quality = io.BytesIO(), int(random.integers(5, 101))
        options = {"subsampling": subsampling, "optimize": optimize, "restart_marker_rows": restarts}
        noise.convert(mode).save(file, "JPEG", quality=quality, **options)
        files.append(file.getvalue())
    return files


def damaged(content: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A copy with a few bytes changed, mostly in the header, or with a part lost, repeated or filled."""
    content, kind = content.copy(), random.integers(7)
    if not len(content):
        return content
    start, end = np.sort(random.integers(len(content) + 1, size=2))
    if kind < 3:
        places = random.integers(min(len(content), 700) if kind else len(content), size=random.integers(1, 4))
        content[places] = random.choice([0, 1, 0xFF, *random.integers(256, size=3)], len(places))
    elif kind == 3:
        content[start:end] = random.choice([0, 0xFF, random.integers(256)])
    elif kind == 4:
        return content[:end].copy()
    elif kind == 5:
        return np.concatenate([content[:start], content[end:]])
    else:
        return np.concatenate([content[:end], content[start:]])
    return content


def try_case(cutter: Any, files: list[bytes], random: np.random.Generator) -> str:
    jpeg, other = (np.frombuffer(bytearray(files[i]), np.uint8) for i in random.integers(len(files), size=2))
    kind, budget = random.integers(5), int(random.choice([40, 400, 10**6]))
    table = cutter.seek_table(other if kind == 0 else jpeg, budget)
    if kind == 1:
        table = damaged(table, random)
    elif kind > 1:
        jpeg = damaged(jpeg, random)
        table = table if kind == 2 else cutter.seek_table(jpeg, budget if kind == 3 else 0)
    size = (0, 0)
    for marker in (b"\xff\xc0", b"\xff\xc1"):
        if (at := jpeg.tobytes().rfind(marker + b"\0")) >= 0:
            size = (int.from_bytes(jpeg[at + 7 : at + 9]), int.from_bytes(jpeg[at + 5 : at + 7]))
    across, down = (sorted(random.integers(-9, side + 9, 2).tolist()) for side in size)
    before = jpeg.copy()
    length = cutter.cut(jpeg, table, size, (across[0], down[0], across[1], down[1]), 2)[0]
    assert 0 < length <= len(jpeg) or np.array_equal(jpeg, before)
    return "cut" if length else "refused"


def main(cases: int, paths: list[str]) -> None:
    with tempfile.TemporaryDirectory() as cache:  # the usual cache holds code without the checks
        os.environ.update(NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=cache)
        from dali_imagenet.pipelines.decode import cutter

        random = np.random.default_rng(0)
        files = drawn_jpegs(random) + [Path(path).read_bytes() for path in paths]
        print(dict(Counter(try_case(cutter, files, random) for _ in range(cases))), "and none out of bounds")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
