"""One way to read a split from a table, and the refusal that offers several."""

from dataclasses import dataclass
from functools import cached_property

from dali_imagenet.pipelines.sources.folder_rules import DoubtfulFoldersError, is_bare_wrapper
from dali_imagenet.pipelines.sources.folders import class_folders
from dali_imagenet.pipelines.sources.label_columns import (
    LabelColumn,
    label_columns,
    same_grouping,
)
from dali_imagenet.pipelines.sources.label_file import ImageList
from dali_imagenet.pipelines.sources.labels import as_numbers
from dali_imagenet.pipelines.sources.split import Split
from dali_imagenet.utils.errors import UserError, first_few, shortened

FOLDERS_FLAG = "--labels-from folders"
_MAX_SHOWN_READINGS = 12


class SeveralReadingsError(UserError):
    """`choices` has the flags that choose each reading, and what it gives."""

    def __init__(self, problem: str, choices: dict[str, str] | None = None) -> None:
        shown = list((choices or {}).items())[:_MAX_SHOWN_READINGS]
        width = max((len(flags) for flags, _ in shown), default=0)
        super().__init__(
            "\n  ".join([problem, *(f"{flags:{width}}  {result}".rstrip() for flags, result in shown)])
        )


@dataclass(frozen=True)
class Reading:
    images: ImageList
    column: LabelColumn

    @cached_property
    def labels(self) -> dict[str, str]:
        return self.images.values(self.column.cells)

    def agrees_with(self, other: dict[str, str]) -> bool:
        """Whether it groups the images that both have in the same way, and swaps no names."""
        both = [path for path in self.labels if path in other]
        ours, theirs = [self.labels[path] for path in both], [other[path] for path in both]
        are_swapped = ours != theirs and set(ours) <= set(theirs) and not all(map(str.isdecimal, theirs))
        return same_grouping(ours, theirs) and not are_swapped

    def repeats(self, other: "Reading") -> bool:
        """Whether it is the same list in another file, perhaps with numbers in place of names."""
        if self.images is other.images or self.labels.keys() != other.labels.keys():
            return False
        is_numbered = [bool(as_numbers(list(reading.labels.values()))) for reading in (self, other)]
        return self.labels == other.labels or (sum(is_numbered) == 1 and self.agrees_with(other.labels))


def distinct_readings(readings: list[Reading]) -> list[Reading]:
    kept: list[Reading] = []
    for reading in readings:
        if not any(map(reading.repeats, kept)):
            kept.append(reading)
    return kept


def with_tags_if_asked(readings: list[Reading], split: Split) -> list[Reading]:
    """--multi-label chooses the readings that have tags, if there are any."""
    if not split.options.tags.multi_label:
        return readings
    return [reading for reading in readings if reading.column.may_have_tags] or readings


def tag_flags(reading: Reading, split: Split) -> list[str]:
    """What a reading needs besides the flags that choose it."""
    column = reading.column
    is_open = split.options.tags.multi_label is None and not column.marks and column.may_have_tags
    return ["--multi-label"] if is_open else []


def refusal(
    split: Split, readings: list[Reading], table_count: int, class_of: dict[str, str] | None = None
) -> SeveralReadingsError:
    """`class_of` has each image's class folder, if the folders are a reading too."""
    tables = {reading.images.table.path for reading in readings}
    choices = {}
    if class_of is not None:
        classes = first_few(sorted(set(class_of.values())))
        wrappers = {f"/{path}".partition(f"/{name}/")[0][1:] for path, name in class_of.items()}
        flag = _folders_flag(split, wrappers.pop() if len(wrappers) == 1 else "")
        choices[flag] = f"{len(class_of)} images, in the classes {classes}"
    for reading in readings:
        table, flags = reading.images.table, []
        if table_count > 1 and (class_of is not None or len(tables) > 1):
            flags.append(split.flag_for(table.path))
        elif class_of is not None:
            flags.append("--labels-from file")
        if reading.column.name and len(label_columns(table, None)) > 1:
            flags.append(reading.column.flag)
        has_tags = reading.column.may_have_tags and split.options.tags.multi_label is not False
        choices[" ".join([*flags, *tag_flags(reading, split)])] = _describe(reading, class_of or {}, has_tags)
    place = split.label_file or split.folder or split.dataset / split.names[0]
    return SeveralReadingsError(f"{place} can be read in {len(choices)} ways. Choose one:", choices)


def doubt_of_folders(split: Split, error: DoubtfulFoldersError) -> SeveralReadingsError:
    assert split.source is not None
    choices = {split.flag_for(split.source.root / name): f"only {name}" for name in error.folders[:8]}
    if split.folder is not None:
        choices[_folders_flag(split, error.wrapper)] = "these folders are the classes"
    advice = "Choose one:" if len(choices) > 1 else f"List the labels in {split.names[0]}.csv, or give:"
    return SeveralReadingsError(f"{error} {advice if choices else ''}", choices)


def _folders_flag(split: Split, wrapper: str) -> str:
    """The flags that make the folders in `wrapper` the classes."""
    root = split.folder
    if root is None or not wrapper or not (root / wrapper).is_dir():
        return FOLDERS_FLAG
    if class_folders(root) == [wrapper] and is_bare_wrapper(root, wrapper):
        return FOLDERS_FLAG
    return f"{split.flag_for(root / wrapper)} {FOLDERS_FLAG}"


def _describe(reading: Reading, class_of: dict[str, str], has_tags: bool) -> str:
    images, table = reading.images, reading.images.table
    classes = sorted(set(reading.labels.values()))
    text = f"{len(images.found)} images of {table.path.name}, in the classes {first_few(classes)}"
    if has_tags:
        text = f"{len(images.found)} images of {table.path.name}, with tags: {first_few(classes[::-1], 2)}"
    if missing := images.paths.count(""):
        text += f"; it lists {missing} more that are missing"
    if set(classes) <= set(class_of.values()):
        for path, label in reading.labels.items():
            if class_of.get(path, label) != label:
                line = table.line_numbers[images.found[path]]
                return f"{text}; line {line} labels {shortened(path)} as {shortened(label)}"
    return text
