import asyncio

from fastapi import BackgroundTasks, Depends, FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

import tokenbook
from tokenbook.attribution import get_current_labels


def record_spend(step):
    tokenbook.record("pinecone", step=step)


def test_tags_reach_handlers_threads_streamed_bodies_and_background_tasks():
    app = FastAPI()
    app.add_middleware(
        tokenbook.ASGIMiddleware, headers={"tenant": "X-Tenant"}, tags=lambda scope: {"feature": scope["path"]}
    )

    @app.get("/sync")
    def handle_sync(background: BackgroundTasks):
        background.add_task(record_spend, "background")
        return StreamingResponse(str(record_spend("sync body")) for _ in range(1))

    @app.get("/async")
    async def handle_async():
        async def stream_body():
            await asyncio.sleep(0)
            yield str(record_spend("async body"))

        return StreamingResponse(stream_body())

    with tokenbook.testing.capture() as events, TestClient(app) as client:
        client.get("/sync", headers={"x-tenant": "müller".encode()})
        client.get("/async")
    assert [(event.step, event.tenant, event.feature) for event in events] == [
        ("sync body", "müller", "/sync"),
        ("background", "müller", "/sync"),
        ("async body", None, "/async"),
    ]


def test_an_async_dependency_can_tag_a_request_once_it_is_authenticated():
    async def authenticate(name: str):
        with tokenbook.tags(tenant=name):
            yield

    app = FastAPI(dependencies=[Depends(authenticate)])

    @app.get("/")
    @tokenbook.tags(feature="chat")
    def handle_chat(name: str):
        return StreamingResponse(str(record_spend(name)) for _ in range(1))

    with tokenbook.testing.capture() as events:
        TestClient(app).get("/?name=acme")
    assert [(event.tenant, event.step) for event in events] == [("acme", "acme")]


def test_a_request_inherits_outer_tags_but_not_those_of_the_previous_request():
    observed = []

    async def app(scope, receive, send):
        observed.append((get_current_labels().get("tenant"), get_current_labels().get("feature")))
        if scope["headers"]:
            await asyncio.create_task(wrapped({"type": "http", "headers": []}, receive, send))

    wrapped = tokenbook.ASGIMiddleware(app, headers={"tenant": "X-Tenant"})
    with tokenbook.tags(feature="outer"):
        asyncio.run(wrapped({"type": "http", "headers": [(b"x-tenant", b"acme")]}, None, None))
    assert observed == [("acme", "outer"), (None, "outer")]


def test_lifespan_shutdown_flushes(events_api, monkeypatch):
    monkeypatch.setattr("tokenbook.delivery.shipper.SEND_INTERVAL_SECONDS", 8e9)  # only a flush sends
    monkeypatch.setattr("tokenbook.integrations.asgi.SHUTDOWN_TIMEOUT_SECONDS", 60)
    tokenbook.init()
    assert tokenbook.flush(60)
    with TestClient(tokenbook.ASGIMiddleware(FastAPI())):
        record_spend("last")
    assert len(events_api.lines) == 1
