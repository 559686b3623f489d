"""Read the GPU code out of a plan's library."""

import os
import re
import struct
import subprocess

import msgpack

from precast.runtime.system.gpus import cuda_package

CUDA, AMDGPU = 190, 224  # ELF's machine numbers


def embedded_image(library, machine):
    """TVM writes an image's length just before it."""
    content, start = library.read_bytes(), 0
    while struct.unpack_from("<H", content, start + 18)[0] != machine:
        start = content.index(b"\x7fELF", start + 1)
    return content[start : start + struct.unpack_from("<Q", content, start - 8)[0]]


def amd_metadata(image):
    """The note in which the compiler describes each kernel to the driver."""
    name = image.index(b"AMDGPU\0")
    return msgpack.unpackb(image[name + 8 : name + 8 + struct.unpack_from("<I", image, name - 8)[0]])


def cuda_kernels(library):
    """Return the listing of a library's machine code, and each kernel's lines in it: labels and instructions."""
    cubin = library.with_suffix(f".{os.getpid()}.cubin")
    cubin.write_bytes(embedded_image(library, CUDA))
    text = subprocess.check_output([cuda_package("bin/nvdisasm"), cubin], text=True)
    sections = re.findall(r"\.section\s+\.text\.(\w+),(.*?)(?=\.section\s|\Z)", text, re.DOTALL)
    line = r"^(\.L\w+:)|/\*[0-9a-f]{4,}\*/\s+(.*?) *;"
    return text, {name: list(map("".join, re.findall(line, body, re.MULTILINE))) for name, body in sections}


def amd_kernels(image):
    """Return each function's machine code, as 32-bit words, from the ELF symbol table."""
    (start,), (count,) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<H", image, 60)
    sections = list(struct.iter_unpack("<IIQQQQIIQQ", image[start : start + 64 * count]))
    *_, offset, size, link, _, _, _ = next(section for section in sections if section[1] == 2)
    kernels = {}
    for name, kind, _, number, address, length in struct.iter_unpack("<IBBHQQ", image[offset : offset + size]):
        if kind & 15 == 2:
            name = image[sections[link][4] + name :].partition(b"\0")[0].decode()
            first = sections[number][4] + address - sections[number][3]
            kernels[name] = struct.unpack_from(f"<{length // 4}I", image, first)
    return kernels
