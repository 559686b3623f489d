"""The tiny GGUF files that `tests/references/make_gguf.py` made with llama.cpp, and a way to edit them."""

import functools
from pathlib import Path

import gguf
import numpy as np

FOLDER = Path(__file__).parents[1] / "references" / "gguf"
TOKENS = np.random.RandomState(0).randint(0, 256, 120).tolist()
POSITIONS = [2, 40, 80, 119]  # whose logits are saved: most are past the windows and the original rope lengths
TEXTS = [
    "It's the helicopter's 1234567th turn, I'LL say:  two  spaces,\n\n  a/b:/\n/c\tand camelCaseWORDs 12 34  ",
    " Où est 🦜龘?\r\n",
    "<s>the turn<|end|>\n  the end",
]
TEMPLATE = "{{ bos_token }}{% for message in messages %}[{{ message.role }}]{{ message.content }}<|end|>{% endfor %}"


@functools.cache
def read(name):
    """The package's reader, and the metadata that it finds."""
    reader = gguf.GGUFReader(FOLDER / f"{name}.gguf")
    return reader, {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}


def rewrite(name, path, changes=(), *, tensors=None):
    """A copy with other metadata, where None removes a key. `tensors` edits {name: (bytes or floats, type)}."""
    reader, fields = read(name)
    fields = fields | dict(changes)
    writer = gguf.GGUFWriter(path, fields.pop("general.architecture"))
    for key, value in fields.items():
        if value is not None:
            kind = reader.fields[key].types[0] if key in reader.fields else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    stored = {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}
    for key, (data, kind) in (tensors(stored) if tensors else stored).items():
        writer.add_tensor(key, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
