"""Writing a page: one HTML file with its style, its script and its pictures inside.

Jinja escapes every value, so names stay text. As a second guard, the page's content security policy lets the
browser run only our own script, and fetch nothing.
"""

import base64
import hashlib
import math
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from dali_imagenet.pipelines.tools.access import Readers
from dali_imagenet.utils.files import atomic_write
from dali_imagenet.utils.terminal import escaped


def write_page(path: Path, template: str, page: object, readers: Readers) -> None:
    """The template gets `page`. Only `readers`, who can read the dataset, can read the file."""
    script = _own_file("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    text = (
        _environment()
        .get_template(f"{template}.html.j2")
        .render(page=page, style=_own_file("page.css"), script=script, script_digest=digest)
    )
    with atomic_write(path, private=True) as temporary:
        temporary.write_text(text, "utf-8")
        readers.grant(temporary)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("dali_imagenet.pages"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"count": "{:,}".format, "percent": _percent, "fixed": _fixed}
    return environment


def _own_file(name: str) -> Markup:
    return Markup(Path(__file__).with_name("templates").joinpath(name).read_text("utf-8"))


def _printable(value: object) -> object:
    """A name may have control characters, or bytes that are not UTF-8. They are shown as in a terminal."""
    return escaped(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _percent(fraction: float, digits: int = 1) -> str:
    return f"{100 * fraction:.{digits}f}%"


def _fixed(value: float, digits: int = 1) -> str:
    return f"{value:.{digits}f}" if math.isfinite(value) else "-"
