"""The error for a user's mistake, and helpers for its wording."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(ValueError):
    """Bad input, such as a wrong argument or a damaged file.

    Like any `ValueError`, it takes the message as its argument. Commands print that message with no
    traceback, and exit with status 2.
    """


class WorkerLostError(RuntimeError):
    """A worker's process or machine has died. Unlike an exception in its code, this is worth a retry."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known words; empty if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=3)
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""


def first_few(items: Sequence[object], limit: int = 3) -> str:
    shown = ", ".join(str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit} more"


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
