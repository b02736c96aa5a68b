"""`chunks`: identifies the retrieved texts in a prompt, without modifying it."""

from collections.abc import Collection, Mapping
from math import log2

from tokenbook import faults
from tokenbook.attribution import Labels, Scope, normalize_labels
from tokenbook.scopes import Tags

_TEXT_FIELDS = ("page_content", "text", "content")
_BYTES_PER_TOKEN = 4


class Chunks(Tags):
    """A `Tags` block that also holds the texts, so they propagate like tags into tasks, threads and generators."""

    __slots__ = ("texts",)

    def __init__(self, labels: Labels, texts: list[str]) -> None:
        super().__init__(labels)
        self.texts = texts


def chunks(
    retrieved: Collection[object],
    *,
    k: int | None = None,
    chunk_size: int | None = None,
    rerank_depth: int | None = None,
) -> Chunks:
    """Mark the retrieved texts in the prompts of the calls that start inside the `with` block.

    `retrieved` holds strings, or objects or dicts with `page_content`, `text` or `content`. The calls are tagged with
    `k` (default: the number of chunks), `chunk_size` (default: an estimate) and `rerank_depth`.
    """
    try:
        texts = _extract_texts(retrieved)
    except Exception:
        faults.log_warning("chunks", "chunks() takes a list of strings or documents, so nothing was marked")
        return Chunks({}, [])
    size = chunk_size or _estimate_chunk_size(texts)
    labels = {"k": len(texts) if k is None else k, "chunk_size": size, "rerank_depth": rerank_depth}
    return Chunks(normalize_labels(labels), texts)


def get_chunk_texts(scope: Scope) -> list[str]:
    """Return the texts of the innermost `chunks` block."""
    return next((owner.texts for owner in scope.iter_owners() if isinstance(owner, Chunks)), [])


def _extract_texts(retrieved: Collection[object]) -> list[str]:
    if isinstance(retrieved, str):
        return [retrieved]
    if iter(retrieved) is iter(retrieved):
        raise TypeError("reading an iterator would exhaust it before the prompt is built")
    return [item if isinstance(item, str) else _extract_document_text(item) for item in retrieved]


def _extract_document_text(document: object) -> str:
    for name in _TEXT_FIELDS:
        text = document.get(name) if isinstance(document, Mapping) else getattr(document, name, None)
        if isinstance(text, str):
            return text
    raise TypeError("the document has no text")


def _estimate_chunk_size(texts: list[str]) -> str | None:
    """Round the longest chunk's token count to a power of two, so that calls on one index get the same tag."""
    prefix = texts[0][:400] if texts else ""
    if not prefix:
        return None
    size_bytes = max(map(len, texts)) * len(prefix.encode(errors="replace")) / len(prefix)
    return f"~{2 ** round(log2(max(size_bytes / _BYTES_PER_TOKEN, 1)))}"
