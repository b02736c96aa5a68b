import threading

from tests.producers.gateway.harness import CHAT_BODY, CHAT_PATH, CHAT_REQUEST, encode_response
from tests.support.processes import wait_until


def test_responses_during_draining_tell_the_client_to_close_the_connection(gateway, upstream):
    may_respond = threading.Event()
    upstream.scripts = [encode_response(), [may_respond, encode_response()]]
    idle = gateway.open_request()
    first_response = idle.getresponse()
    assert (first_response.read(), first_response.will_close) == (CHAT_BODY, False)
    in_flight = gateway.open_request()
    wait_until(lambda: len(upstream.requests) == 2)
    draining = gateway.start_draining()
    idle.request("POST", CHAT_PATH, b"{}")
    may_respond.set()
    for connection in (idle, in_flight):
        with connection.getresponse() as response:
            assert (response.read(), response.will_close) == (CHAT_BODY, True)
    draining.result(60)


def test_draining_waits_until_a_slow_client_has_the_whole_response(small_buffer_gateway, upstream, events):
    gateway, body = small_buffer_gateway, CHAT_BODY.ljust(50_000)
    upstream.scripts = [encode_response(body)]
    connection = gateway.open_slow_request(CHAT_REQUEST)
    wait_until(lambda: events and not gateway.server.request_count)
    draining = gateway.start_draining()
    assert not draining.done()
    assert connection.getresponse().read() == body
    draining.result(60)
    connection.close()
