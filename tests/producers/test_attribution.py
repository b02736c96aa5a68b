import asyncio
import enum
import inspect
import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

from tests.producers.events import make_event
from tokenbook import attribution, carry, tags
from tokenbook.attribution import get_current_labels
from tokenbook_schemas.records import parse_record


@pytest.fixture(autouse=True)
def _clear_default_labels(monkeypatch):
    monkeypatch.setattr(attribution, "_default_labels", {})


def test_blocks_nest_and_unwind_on_an_exception():
    with tags(tenant="acme", step="outer", team="search"):
        with pytest.raises(KeyError), tags(step="inner", tenant=None, plan="pro"):  # noqa: PT012
            assert get_current_labels() == {
                "tenant": "acme",
                "step": "inner",
                "tags": {"team": "search", "plan": "pro"},
            }
            raise KeyError
        assert get_current_labels() == {"tenant": "acme", "step": "outer", "tags": {"team": "search"}}
    assert get_current_labels() == {}


def test_values_are_converted_to_strings():
    plan = enum.Enum("Plan", {"PRO": "pro"}).PRO
    with tags(tenant=0, user_id=uuid.UUID(int=1), account=b"main", tags={"cost centre": 7, "feature": plan}):
        assert get_current_labels() == {
            "tenant": "0",
            "user_id": "00000000-0000-0000-0000-000000000001",
            "account": "main",
            "feature": "pro",
            "tags": {"cost centre": "7"},
        }


LABEL_VALUES = st.one_of(st.none(), st.integers(), st.binary(), st.text(st.characters()), st.just("\ud800" + "é" * 999))
LABEL_NAMES = st.sampled_from(["tenant", "tags", "", "k" * 999, "\udfff", "status"]) | st.text(max_size=3)


@given(st.dictionaries(LABEL_NAMES, LABEL_VALUES), st.dictionaries(LABEL_NAMES, LABEL_VALUES), st.integers(0, 90))
def test_arbitrary_tags_produce_a_valid_event(outer_tags, metadata, extra_tag_count):
    with tags(**outer_tags), tags(**{f"key{n}": n for n in range(extra_tag_count)}):
        assert parse_record(json.dumps(make_event(**get_current_labels(metadata))).encode()).status == "ok"


def test_each_caller_gets_its_own_copy():
    with tags(team="search"):
        get_current_labels()["tags"]["team"] = "changed"
        assert get_current_labels() == {"tags": {"team": "search"}}


def test_request_metadata_contributes_only_label_fields():
    with tags(tenant="acme", feature="chat"):
        labels = get_current_labels(
            {"feature": "summary", "user_id": 7, "note": "private", "step": {"text": "private"}}
        )
    assert labels == {"tenant": "acme", "feature": "summary", "user_id": "7"}
    assert get_current_labels("not a mapping") == {}


def test_defaults_come_from_arguments_then_variables_and_tags_override_them(monkeypatch):
    monkeypatch.setenv("TOKENBOOK_SERVICE", "from-variable")
    monkeypatch.setenv("TOKENBOOK_ENVIRONMENT", "staging")
    attribution.set_default_labels(service="api", account="main")
    with tags(account="research"):
        assert get_current_labels() == {"service": "api", "environment": "staging", "account": "research"}


def test_the_current_span_sets_the_default_trace_id():
    with TracerProvider().get_tracer("test").start_as_current_span("answer") as span:
        assert get_current_labels() == {"trace_id": f"{span.get_span_context().trace_id:032x}"}
        with tags(trace_id="mine"):
            assert get_current_labels() == {"trace_id": "mine"}
    assert get_current_labels() == {}


def test_threads_can_share_a_block_object():
    shared_block, barrier = tags(step="embed"), threading.Barrier(8)

    def read_labels(tenant):
        with tags(tenant=tenant):
            with shared_block, shared_block:
                barrier.wait(30)
                inner_labels = get_current_labels()
            return inner_labels, get_current_labels()

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(read_labels, "abcdefgh"))
    assert results == [({"tenant": name, "step": "embed"}, {"tenant": name}) for name in "abcdefgh"]


def test_closing_a_block_out_of_order_or_in_another_context_keeps_other_blocks():
    first, second = tags(tenant="a"), tags(step="b")
    first.__enter__()
    second.__enter__()
    first.__exit__()
    assert get_current_labels() == {"step": "b"}
    copy_context().run(first.__enter__)
    first.__exit__()
    assert get_current_labels() == {"step": "b"}
    second.__exit__()
    assert get_current_labels() == {}


def test_concurrent_tasks_keep_their_own_tags():
    @tags(step="answer")
    async def generate_answer(tenant):
        async with tags(tenant=tenant):
            await asyncio.sleep(0)
            return get_current_labels()

    async def main():
        return await asyncio.gather(generate_answer("a"), generate_answer("b"))

    assert inspect.iscoroutinefunction(generate_answer)
    assert asyncio.run(main()) == [{"step": "answer", "tenant": "a"}, {"step": "answer", "tenant": "b"}]


def test_a_decorated_generator_does_not_leak_its_tags():
    labels_at_close = []

    @tags(step="stream")
    def stream_chunks():
        try:
            with tags(tenant="acme"):
                sent = yield get_current_labels()
                try:
                    yield sent
                except KeyError:
                    yield get_current_labels()
        finally:
            labels_at_close.append(get_current_labels())

    chunks = stream_chunks()
    assert inspect.isgeneratorfunction(stream_chunks)
    assert next(chunks) == {"step": "stream", "tenant": "acme"}
    assert get_current_labels() == {}
    assert chunks.send("echo") == "echo"
    assert chunks.throw(KeyError()) == {"step": "stream", "tenant": "acme"}
    chunks.close()
    assert labels_at_close == [{"step": "stream"}]


def test_a_decorated_async_generator_does_not_leak_its_tags():
    labels_at_close = []

    @tags(step="stream")
    async def stream_chunks():
        try:
            await asyncio.sleep(0)
            yield (yield get_current_labels())
        finally:
            await asyncio.sleep(0)
            labels_at_close.append(get_current_labels())

    async def main():
        chunks = stream_chunks()
        results = [await anext(chunks), get_current_labels(), await chunks.asend("echo")]
        await chunks.aclose()
        return results

    assert inspect.isasyncgenfunction(stream_chunks)
    assert asyncio.run(main()) == [{"step": "stream"}, {}, "echo"]
    assert labels_at_close == [{"step": "stream"}]


def test_an_abandoned_async_generator_closes_cleanly_with_its_loop(caplog):
    labels_at_close = []

    @tags(step="stream")
    async def stream_chunks():
        try:
            yield 1
        finally:
            await asyncio.sleep(0)
            labels_at_close.append(get_current_labels())

    async def main():
        generators = [stream_chunks() for _ in range(20)]
        for chunks in generators:
            await anext(chunks)
        return generators

    asyncio.run(main())
    assert labels_at_close == [{"step": "stream"}] * 20
    assert not caplog.records


def test_tags_propagate_to_a_returned_generator_or_coroutine():
    async def get_labels_async():
        return get_current_labels()

    with tags(tenant="acme"):
        chunks = tags(step="s")(lambda: (get_current_labels() for _ in range(1)))()
        coroutine = tags(step="s")(lambda: get_labels_async())()
    assert [*chunks, asyncio.run(coroutine)] == [{"tenant": "acme", "step": "s"}] * 2


def test_carry_binds_functions_and_iterators_to_the_current_tags():
    async def yield_labels():
        yield get_current_labels()

    async def collect_items(source):
        return [item async for item in source]

    with tags(tenant="acme"):
        function, iterator = carry(get_current_labels), carry(iter(get_current_labels, None))
        async_iterator = carry(yield_labels())
    with tags(tenant="other"), ThreadPoolExecutor(1) as pool:
        results = [pool.submit(function).result(), next(iterator), *asyncio.run(collect_items(async_iterator))]
        assert get_current_labels() == {"tenant": "other"}
    assert results == [{"tenant": "acme"}] * 3
    with pytest.raises(TypeError, match="not int"):
        carry(3)
