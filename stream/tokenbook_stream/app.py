"""The Faust app: one topic, one agent, two partition callbacks and the progress timer.

A failure has one of three outcomes:

- ClickHouse or Kafka returns an error: the worker reports it, retries, and reads nothing more until it succeeds.
- A record is invalid: the ledger stores a dead letter.
- Any other error stops the worker.

In each case, no stored offset passes a record that is not stored.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import faust
from faust.types import TP

from tokenbook_stream.ingestor import Ingestor
from tokenbook_stream.kafka.transport import BatchApp
from tokenbook_stream.progress import ProgressMonitor

_PROGRESS_INTERVAL_SECONDS = 2.0


def register_handlers(app: BatchApp, ingestor: Ingestor, on_failure: Callable[[BaseException], None]) -> None:
    """`on_failure` receives any unexpected error, and must stop the worker."""
    usage_topic = app.topic(ingestor.admin.topic, acks=False)
    monitor = ProgressMonitor(ingestor, group=app.conf.id)

    async def stop_on_error(operation: Awaitable[None]) -> None:
        """Without this, Faust would restart a failed agent and continue after the failed batch."""
        try:
            await operation
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # a panic in polars is not an Exception
            on_failure(error)

    @app.agent(usage_topic)
    async def price_and_store(batches: faust.StreamT[Any]) -> None:
        async for batch in batches:
            await stop_on_error(ingestor.store_batch(batch))

    @app.on_partitions_assigned.connect  # type: ignore[arg-type]
    async def resume_from_ledger(_: faust.App, assigned: set[TP], **__: Any) -> None:
        await stop_on_error(ingestor.resume_partitions({key.partition for key in assigned}))

    @app.on_partitions_revoked.connect  # type: ignore[arg-type]
    async def clear_assignment(_: faust.App, revoked: set[TP], **__: Any) -> None:
        ingestor.assignment = None

    @app.timer(_PROGRESS_INTERVAL_SECONDS, traced=False)  # type: ignore[untyped-decorator]
    async def record_progress() -> None:
        await stop_on_error(monitor.record_progress())
