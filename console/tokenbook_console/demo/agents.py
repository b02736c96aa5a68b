"""A multi-agent support workflow that calls the fake provider through the real OpenAI SDK. One of its runs loops."""

from collections.abc import Iterator
from typing import Any

import tokenbook
from tokenbook_console.demo.answer_specs import generate_text
from tokenbook_console.demo.traffic import create_openai_client

LABELS = frozendict(tenant="acme", feature="support-agent", step="resolve")
WORKFLOW = "resolve-ticket"
LOOPING_RUN = "ticket-4103"
SEARCH_COUNTS = frozendict({"ticket-4101": 1, "ticket-4102": 2, LOOPING_RUN: 12, "ticket-4104": 1})
"""By trace id."""

_HEADERS = frozendict({f"x-demo-{name}": value for name, value in LABELS.items()})


def send_agent_runs(provider_url: str) -> None:
    """The caller calls `tokenbook.init` and `flush`."""
    with create_openai_client(provider_url) as client:
        for trace_id in SEARCH_COUNTS:
            with tokenbook.tags(**LABELS, workflow=WORKFLOW, trace_id=trace_id):
                _run_triage_agent(client, trace_id)


@tokenbook.tags(agent="triage")
def _run_triage_agent(client: Any, trace_id: str) -> None:
    question = generate_text(trace_id, word_count=80)
    _create_completion(client, "gpt-4.1-nano", ["Route the ticket.", question])
    notes = _run_researcher_agent(client, trace_id, question)
    with tokenbook.tags(agent="writer"):
        _create_completion(client, "gpt-5.4-mini", ["Write the reply.", question, notes])


@tokenbook.tags(agent="researcher")
def _run_researcher_agent(client: Any, trace_id: str, question: str) -> str:
    history = [generate_text("Research the ticket", word_count=900), question]
    for search_query in _iter_search_queries(trace_id):
        history.append(_create_completion(client, "gpt-5.2", history))
        with tokenbook.tags(tool="search_docs"):
            pages = generate_text(search_query, word_count=1500)
            history.append(_create_completion(client, "gpt-5.4-mini", ["Summarize the pages.", pages]))
    return _create_completion(client, "gpt-5.2", history)


def _iter_search_queries(trace_id: str) -> Iterator[str]:
    for index in range(SEARCH_COUNTS[trace_id]):
        yield trace_id if trace_id == LOOPING_RUN else f"{trace_id}, query {index}"


def _create_completion(client: Any, model: str, texts: list[str]) -> str:
    messages = [{"role": "user" if index else "system", "content": text} for index, text in enumerate(texts)]
    response = client.chat.completions.create(model=model, messages=messages, extra_headers=dict(_HEADERS))
    return str(response.choices[0].message.content)
