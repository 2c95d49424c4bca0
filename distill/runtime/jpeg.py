"""Inspect a JPEG's segments, and repair one that lacks only the end-of-image marker, as some cameras write it."""

import hashlib
import io
import re
import struct

from PIL import Image

_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = 0xDA
_START_OF_FRAME_MARKERS = (0xC0, 0xC2)  # baseline and progressive
_PLAIN_MARKERS = frozenset([*_START_OF_FRAME_MARKERS, 0xC4, 0xDB, 0xDD, 0xE0, 0xFE])
"""Also the Huffman and quantization tables, the restart interval, JFIF and comments. EXIF, XMP and ICC are not."""
_MARKER_PATTERN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")  # not byte stuffing, a restart marker or padding
_FILLER = b"".join(bytes([*range(213 - index, 0, -13), 0xFF, 0xD0 + index % 8]) for index in range(9))
"""Arbitrary entropy-coded data, with every restart marker so that it also continues a scan that expects one."""


def find_plain_size(content: bytes) -> tuple[int, int] | None:
    """Return the width and height of an 8-bit color JPEG without metadata, and None for any other `content`."""
    if not content.startswith(b"\xff\xd8"):
        return None
    offset, size = 2, None
    while offset + 10 <= len(content):
        prefix, marker, length, bits, height, width, component_count = struct.unpack_from(">BBHBHHB", content, offset)
        if prefix != 0xFF or marker not in _PLAIN_MARKERS:
            return size if (prefix, marker) == (0xFF, _START_OF_SCAN) else None
        if marker in _START_OF_FRAME_MARKERS:
            if size or (bits, component_count) != (8, 3) or not (width and height):
                return None
            size = width, height
        offset += 2 + length
    return None


def restore_end_marker(content: bytes, component_count: int) -> bytes:
    """Return `content` up to the end of its last scan, with the marker. Raises `OSError` if pixel data is missing."""
    scans = content[: _find_last_scan_end(content, component_count)].rstrip(b"\xff")
    # libjpeg fills missing blocks with gray and reports no error. Only an incomplete scan reads the filler.
    if _hash_pixels(scans + _END_OF_IMAGE) != _hash_pixels(scans + _FILLER + _END_OF_IMAGE):
        raise OSError("image file is truncated")
    return scans + _END_OF_IMAGE


def _find_last_scan_end(content: bytes, component_count: int) -> int:
    """Return the offset after the scan that brings the last DCT coefficient to full precision."""
    offset, remaining_count = 2, 64 * component_count
    while marker := _MARKER_PATTERN.search(content, offset):
        if remaining_count <= 0:
            return marker.start()
        offset = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
        if marker[0][1] == _START_OF_SCAN and marker.end() + 2 < offset <= len(content):
            first_coefficient, last_coefficient, bit_positions = content[offset - 3 : offset]
            if not bit_positions & 0x0F:
                remaining_count -= content[marker.end() + 2] * (last_coefficient - first_coefficient + 1)
    if remaining_count > 0:
        raise OSError("image file is truncated")
    return len(content)


def _hash_pixels(content: bytes) -> bytes:
    with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
        digest = hashlib.sha256()
        for top in range(0, image.height, 256):
            digest.update(image.crop((0, top, image.width, min(top + 256, image.height))).tobytes())
        return digest.digest()
