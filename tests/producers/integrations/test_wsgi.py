import io
from wsgiref.util import FileWrapper

import pytest

import tokenbook
from tokenbook.attribution import get_current_labels


def test_tags_are_active_only_while_the_body_is_iterated_or_closed():
    observed = []

    def app(environ, start_response):
        try:
            observed.append(get_current_labels().get("tenant"))
            yield b"first"
            yield b"never read"
        finally:
            observed.append(get_current_labels().get("tenant"))

    environ = {"HTTP_X_TENANT": "müller".encode().decode("latin-1")}
    body = tokenbook.WSGIMiddleware(app, headers={"tenant": "X-Tenant"})(environ, None)
    assert next(iter(body)) == b"first"
    assert "tenant" not in get_current_labels()
    body.close()
    assert observed == ["müller", "müller"]


def test_a_block_that_a_request_leaves_open_does_not_tag_the_next():
    def app(environ, start_response):
        initial_tenant = get_current_labels().get("tenant", "nobody")
        tokenbook.tags(tenant="acme").__enter__()
        return [initial_tenant.encode()]

    wrapped = tokenbook.WSGIMiddleware(app)
    assert [wrapped({}, None), wrapped({}, None)] == [[b"nobody"], [b"nobody"]]


@pytest.mark.parametrize("body", [[b"whole"], FileWrapper(io.BytesIO())])
def test_bodies_that_servers_optimize_are_returned_unwrapped(body):
    assert tokenbook.WSGIMiddleware(lambda *_: body)({"wsgi.file_wrapper": FileWrapper}, None) is body


def test_a_failing_tags_function_does_not_fail_the_request():
    wrapped = tokenbook.WSGIMiddleware(
        lambda *_: [get_current_labels()["tenant"].encode()],
        headers={"tenant": "X-Tenant"},
        tags=lambda environ: environ["user"],
    )
    assert wrapped({"HTTP_X_TENANT": "acme"}, None) == [b"acme"]
