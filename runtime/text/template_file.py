"""Read a user's own chat template."""

import os
import re

from precast.runtime.errors import OptionError
from precast.runtime.text.encoding import read_text_file
from precast.runtime.text.tokenizer import TEMPLATE_FILES

FIELD = "chat_template"


def read_template(path: str | os.PathLike[str]) -> dict[str, bytes]:
    """Return tokenizer files that put this template in place of all of a model's own."""
    source = read_text_file(path, FIELD)
    is_json = re.match(r'\s*\{\s*"', source)  # such as tokenizer_config.json, which holds a template as a string
    if is_json or "messages" not in source or not re.search(r"\{[%{]", source):
        raise OptionError(f"{path} is not a chat template. Give a Jinja file that reads messages.", field=FIELD)
    return dict.fromkeys(TEMPLATE_FILES, source.encode())
