"""Parsing durations, counts and percentages from the command line."""

import re

from dali_imagenet.utils.errors import UserError

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_NUMBER = r"(\d+(?:\.\d*)?|\.\d+)"
_WITH_UNITS = re.compile("".join(f"(?:{_NUMBER}{unit})?" for unit in _UNITS))
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)")  # as SLURM prints it


def read_duration(text: str, flag: str) -> float:
    """Return seconds. `10:30` is refused: SLURM reads it as minutes, and most people as hours."""
    written = text.strip().lower().replace(" ", "")
    if re.fullmatch(_NUMBER, written):
        written += "s"
    if written and (match := _WITH_UNITS.fullmatch(written) or _CLOCK.fullmatch(written)):
        return sum(
            float(count or 0) * unit for count, unit in zip(match.groups(), _UNITS.values(), strict=True)
        )
    raise UserError(f"{flag} must be seconds, or a time such as 90m, 1d12h or 23:30:00, not {text!r}.")


def read_limit(limit: int | float | str, total: int, flag: str) -> float:
    """Return a count. A whole number is one already; "2%" and 0.02 are fractions of `total`."""
    text = str(limit).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = -1.0
    if text.endswith("%") and 0 <= number <= 100:
        return round(number * total / 100, 6)
    if not text.endswith("%") and (0 < number < 1 or (number >= 0 and number.is_integer())):
        return round(number * total, 6) if number < 1 else number
    raise UserError(f"{flag} must be a count, or a share such as 2% or 0.02, not {text!r}.")
