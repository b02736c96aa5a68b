from types import SimpleNamespace

from tokenbook import attribution, chunks


def test_chunks_tags_the_calls_and_accepts_documents():
    with chunks([SimpleNamespace(page_content="x" * 2000), {"text": "y" * 2100}], rerank_depth=20):
        assert attribution.get_current_labels()["tags"] == {"k": "2", "chunk_size": "~512", "rerank_depth": "20"}
    with chunks([], k=4, chunk_size=300):
        assert attribution.get_current_labels()["tags"] == {"k": "4", "chunk_size": "300"}


def test_chunks_neither_exhausts_an_iterator_nor_raises():
    retrieved = iter(["a", "b"])
    with chunks(retrieved), chunks(None), chunks([1]):
        assert "tags" not in attribution.get_current_labels()
    assert list(retrieved) == ["a", "b"]
