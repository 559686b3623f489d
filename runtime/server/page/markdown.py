"""Render a model's Markdown as HTML that can neither run code nor fetch anything.

The parser takes raw HTML for text and writes an image as a link. The sanitizer then allows only what it should write.
"""

from collections.abc import Sequence
from typing import Any

import nh3
from markdown_it import MarkdownIt
from markdown_it.common.utils import escapeHtml
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token

OPEN_BLOCKS = 2  # more text can change the last block, and join it to the one before: "1. a\n\n2" and then ". b"
LINK_SCHEMES = ("http:", "https:", "mailto:")
TAGS = {"p", "br", "hr", "blockquote", "pre", "code", "em", "strong", "s", "a", "ul", "ol", "li"}
TAGS |= {"h1", "h2", "h3", "h4", "h5", "h6", "table", "thead", "tbody", "tr", "th", "td"}


def _image_as_link(renderer: RendererHTML, tokens: Sequence[Token], index: int, options: Any, env: Any) -> str:
    address = str(tokens[index].attrs["src"])
    label = renderer.renderInlineAsText(tokens[index].children, options, env) or address
    return f'<a href="{escapeHtml(address)}">{escapeHtml(label)}</a>'


def _allowed_value(tag: str, attribute: str, value: str) -> str | None:
    """Drop a relative link too, which would lead to this server."""
    return None if attribute == "href" and not value.lower().startswith(LINK_SCHEMES) else value


_PARSER = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
_PARSER.add_render_rule("image", _image_as_link)
_CLEANER = nh3.Cleaner(
    tags=TAGS,
    attributes={"a": {"href"}, "ol": {"start"}, "th": {"align"}, "td": {"align"}},
    attribute_filter=_allowed_value,
    set_tag_attribute_values={"a": {"target": "_blank"}},
)


def render(text: str) -> dict[str, str | int]:
    """Return the HTML in two parts. `settled` is that of the first `lines`, which a stream need not send again."""
    tokens = _PARSER.parse(text)
    for token in tokens:
        if style := token.attrs.pop("style", None):  # a column's alignment, which the page's policy would block
            token.attrs["align"] = str(style).removeprefix("text-align:")
    starts = [(i, token.map[0]) for i, token in enumerate(tokens) if token.level == 0 and token.map]
    cut, lines = starts[-OPEN_BLOCKS] if len(starts) > OPEN_BLOCKS else (0, 0)
    settled, rest = (_PARSER.renderer.render(part, _PARSER.options, {}) for part in (tokens[:cut], tokens[cut:]))
    return {"settled": _CLEANER.clean(settled), "rest": _CLEANER.clean(rest), "lines": lines}
