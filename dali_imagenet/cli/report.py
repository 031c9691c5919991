"""Printing results, as text or as JSON."""

import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

Results = dict[str, Any]


def run_and_print(measure: Callable[[], Results], as_text: Callable[[Results], str], as_json: bool) -> int:
    if as_json:
        logging.getLogger("dali_imagenet").setLevel(logging.WARNING)
    results = measure()
    print(json.dumps(results, indent=2) if as_json else as_text(results))
    return 0


def rate(spread: Mapping[str, float]) -> str:
    digits = 1 if spread["median"] < 100 else 0
    return "{median:.{0}f} ({min:.{0}f} to {max:.{0}f})".format(digits, **spread)


def ratio(spread: Mapping[str, float]) -> str:
    return "{median:.2f}x ({min:.2f} to {max:.2f})".format(**spread)
