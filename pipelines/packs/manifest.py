"""A packed split's manifest: how it was made, its classes, and which shards belong to it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from dali_imagenet.utils.errors import UserError
from dali_imagenet.utils.files import explaining_os_errors, write_whole

FORMAT_VERSION = 1
MANIFEST = "dali-imagenet-pack.json"


@dataclass(frozen=True)
class PackSettings:
    encoding: str = "jpeg"
    size: int | None = None  # the cap on the shorter side
    quality: int | None = None  # of the JPEGs that had to be resized

    def flags(self) -> str:
        return " ".join(f"--{name} {value}" for name, value in asdict(self).items() if value is not None)


@dataclass(frozen=True)
class Manifest:
    settings: PackSettings
    classes: list[str]
    shards: list[str] | None  # the checksum of each one's index; None until all of them are written


class DamagedPackError(UserError):
    def __init__(self, path: Path, fault: str) -> None:
        super().__init__(
            f"The pack file {path} is damaged: {fault}. Copy it again, or repeat the "
            "`dali-imagenet data pack` command that made it, which writes only what is damaged."
        )


def shard_name(number: int) -> str:
    return f"{number:05}.shard"


def is_pack(split: Path) -> bool:
    with explaining_os_errors(f"list the folder {split}"):
        return (split / MANIFEST).exists() or (split / shard_name(0)).exists()


def write_manifest(split: Path, manifest: Manifest) -> None:
    content = {"format_version": FORMAT_VERSION, **asdict(manifest)}
    write_whole(split / MANIFEST, json.dumps({**content, "checksum": _checksum(content)}, indent=1) + "\n")


def read_manifest(split: Path) -> Manifest:
    path = split / MANIFEST
    if not path.exists():
        raise DamagedPackError(path, "it is missing")
    with explaining_os_errors(f"read {path}"):
        text = path.read_bytes()
    try:
        content = dict(json.loads(text))
        is_newer = content["format_version"] > FORMAT_VERSION
    except (ValueError, TypeError, KeyError):
        raise DamagedPackError(path, "it is not a pack's manifest") from None
    if is_newer:
        raise UserError(
            f"The pack {split} has format {content['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade dali-imagenet."
        )
    if content.pop("checksum", None) != _checksum(content):
        raise DamagedPackError(path, "it fails its checksum")
    return Manifest(PackSettings(**content["settings"]), content["classes"], content["shards"])


def _checksum(content: dict[str, Any]) -> str:
    return xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())
