"""A fake OpenAI that streams one chunk at a time, for thousands of connections. Prints its port.

A request's `max_tokens` is its number of chunks, and its `seed` is the time between them, in milliseconds.
"""

import asyncio
import json
import ssl
import sys
from contextlib import suppress
from pathlib import Path

import uvloop

from benchmarks.overhead.fakes import build_completion_response, build_stream_parts

COMPLETION_RESPONSE = build_completion_response()
STREAM_PARTS = {with_usage: build_stream_parts(with_usage) for with_usage in (False, True)}


async def serve_connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(ConnectionError, asyncio.IncompleteReadError):
        while head := (await reader.readuntil(b"\r\n\r\n")).lower():
            length = int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
            request = json.loads(await reader.readexactly(length) or "{}")
            if not request.get("stream"):
                writer.write(COMPLETION_RESPONSE)
                continue
            start, text_chunk, end = STREAM_PARTS["stream_options" in request]
            writer.write(start)
            for index in range((request.get("max_tokens") or request["max_completion_tokens"]) - 1):
                if request["seed"]:
                    await asyncio.sleep(request["seed"] / 1000)
                writer.write(text_chunk.replace(b"word", b"%04d" % index))  # LiteLLM rejects repeated chunks
                await writer.drain()
            writer.write(end)
    writer.close()


async def main(certificate_directory: str | None = None) -> None:
    context = None
    if certificate_directory:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(Path(certificate_directory, "certificate.pem"), Path(certificate_directory, "key.pem"))
    server = await asyncio.start_server(serve_connection, "127.0.0.1", 0, ssl=context, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
