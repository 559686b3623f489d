"""How a user's text file is encoded."""

import codecs


def text_encoding(content: bytes) -> str:
    """UTF-16 if it starts with that byte-order mark, and else UTF-8. Either codec drops the mark."""
    return "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
