"""Read the GPU code out of a plan's library."""

import struct

import msgpack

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
