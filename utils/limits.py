"""Limits that are given as a count or as a share."""

from dali_imagenet.utils.errors import UserError


def read_limit(limit: int | float | str, total: int, flag: str) -> float:
    """A whole number is a count. "2%" and 0.02 are shares of `total`."""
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
