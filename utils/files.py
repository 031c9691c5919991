"""Reading text as people save it, and writing files whole or not at all."""

import codecs
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from dali_imagenet.utils.errors import UserError

PathLike = str | os.PathLike[str]
_PARTIAL_SUFFIX = ".partial"


@contextmanager
def explaining_os_errors(attempt: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot {attempt}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path to fill. It takes the place of `path` once it is complete and on disk."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{_PARTIAL_SUFFIX}")
    try:
        with explaining_os_errors(f"write {path}"):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            _sync(scratch)
            scratch.replace(path)
        with suppress(OSError):  # some file systems cannot sync a folder
            _sync(path.parent)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_whole(path: Path, content: bytes | memoryview | str) -> None:
    if isinstance(content, str):
        content = content.encode(errors="surrogateescape")  # file names need not be valid UTF-8
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()) / "dali-imagenet"


def remove_partial_files(folder: Path) -> None:
    """Delete what a killed writer left behind."""
    for leftover in folder.glob(f".*{_PARTIAL_SUFFIX}"):
        leftover.unlink(missing_ok=True)


def read_text(path: Path, what: str) -> str:
    """Read UTF-8, or UTF-16 with a byte-order mark. Lines end in LF whatever the file has."""
    with explaining_os_errors(f"read the {what} {path}"):
        raw = path.read_bytes()
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise UserError(f"The {what} {path} is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
