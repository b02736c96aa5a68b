"""`tokenbook`, with a worker that saves offsets before it stores their batch. It shows that the audit can fail."""

from tokenbook_console.cli.main import main
from tokenbook_stream.ingestor import Ingestor

store_batch = Ingestor.store_batch


async def commit_then_store(ingestor, batch):
    ingestor._save_offsets(ingestor.assignment, batch.fetches)
    await store_batch(ingestor, batch)


if __name__ == "__main__":
    Ingestor.store_batch = commit_then_store
    main()
