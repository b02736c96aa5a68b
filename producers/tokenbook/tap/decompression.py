"""Decompresses the tap's copy of a response body that the HTTP library has not decompressed yet."""

import zlib
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any
lazy from compression.zstd import ZstdDecompressor

type Decompressor = Callable[[bytes], bytes]


def create_decompressor(content_encoding: bytes) -> Decompressor | None:
    """Return None for an uncompressed body. Raises `ImportError` if the encoding's library is not installed."""
    names = [name for name in content_encoding.lower().replace(b",", b" ").split() if name != b"identity"]
    decompressors = [_create_single_decompressor(name) for name in reversed(names)]
    if len(decompressors) < 2:
        return decompressors[0] if decompressors else None

    def decompress_chunk(chunk: bytes) -> bytes:
        for decompress in decompressors:
            chunk = decompress(chunk)
        return chunk

    return decompress_chunk


def _create_single_decompressor(name: bytes) -> Decompressor:
    if name in (b"gzip", b"x-gzip"):
        return _create_multi_member_decompressor(lambda: zlib.decompressobj(zlib.MAX_WBITS | 16))
    if name == b"deflate":
        return _create_deflate_decompressor()
    if name == b"zstd":
        return _create_multi_member_decompressor(ZstdDecompressor)
    if name == b"br":
        process: Decompressor = import_module("brotli" if find_spec("brotli") else "brotlicffi").Decompressor().process
        return process
    return bytes  # HTTP libraries pass an unknown encoding through unchanged


def _create_multi_member_decompressor(create_member: Callable[[], Any]) -> Decompressor:
    """A streaming server may compress each chunk as a separate gzip member or zstd frame."""
    member = create_member()

    def decompress_chunk(chunk: bytes) -> bytes:
        nonlocal member
        outputs = []
        while chunk:
            if member.eof:
                member = create_member()
            outputs.append(member.decompress(chunk))
            chunk = member.unused_data if member.eof else b""
        return b"".join(outputs)

    return decompress_chunk


def _create_deflate_decompressor() -> Decompressor:
    """Servers send `deflate` both with and without the zlib header."""
    stream: Any = None

    def decompress_chunk(chunk: bytes) -> bytes:
        nonlocal stream
        if stream is None and chunk:
            stream = zlib.decompressobj(zlib.MAX_WBITS if chunk[0] & 0x0F == 8 else -zlib.MAX_WBITS)
        return stream.decompress(chunk) if chunk else b""

    return decompress_chunk
