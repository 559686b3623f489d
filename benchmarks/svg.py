"""What the charts share."""

from xml.sax.saxutils import escape

OURS, THEIRS = "#c2410c", "#475569"


def text(x: float, y: float, words: object, anchor: str = "start", colour: str = "#111") -> str:
    return f'<text x="{x:g}" y="{y:g}" text-anchor="{anchor}" fill="{colour}">{escape(str(words))}</text>'


def document(width: int, height: int, parts: list[str]) -> str:
    """On white, so that it reads on a dark page too."""
    size = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12"'
    paper = '<rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', paper, *parts, "</svg>\n"])
