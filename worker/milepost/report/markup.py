"""Builds HTML and SVG elements with MarkupSafe. All text is escaped, since checkpoints can have any name."""

from collections.abc import Iterable
from typing import TypeAlias

from markupsafe import Markup, escape

from milepost.units import printable

Content: TypeAlias = "str | Iterable[Content] | None"


def tag(name: str, *children: Content, css: str = "", **attributes: str | float) -> Markup:
    """Builds one element. `css` is its class, and an underscore in an attribute's name stands for a hyphen."""
    pairs = attributes | ({"class": css} if css else {})
    opening = join(Markup(' {}="{}"').format(key.replace("_", "-"), join(str(value))) for key, value in pairs.items())
    return Markup("<{0}{1}>{2}</{0}>").format(name, opening, join(children))


def join(content: Content) -> Markup:
    """Concatenates nested content, and escapes each string that is not already Markup."""
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(printable(content))
    return Markup().join(map(join, content or ()))
