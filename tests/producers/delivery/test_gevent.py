import sys

import pytest

from tests.producers.events import deduplicate_records


def run_with_gevent(processes, code, **env):
    script = processes.write_script(code)
    script.write_text("import gevent.monkey; gevent.monkey.patch_all()\n" + script.read_text())
    return processes.wait_for_exit(processes.spawn(sys.executable, script, **env))


def test_greenlets_keep_their_own_tags(processes, read_kafka_records):
    code = """
        def emit_tagged_call(name):
            with tokenbook.tags(tenant=name):
                gevent.sleep(0.001)
                emit_calls(step=name)

        gevent.joinall([gevent.spawn(emit_tagged_call, str(number)) for number in range(20)])
    """
    assert run_with_gevent(processes, code).stderr == ""
    assert [event.tenant == event.step for event in deduplicate_records(read_kafka_records())] == [True] * 20


def test_shipping_over_patched_sockets_does_not_deadlock(processes, events_api):
    result = run_with_gevent(processes, "tokenbook.init(); emit_calls(10); print(tokenbook.flush(60))")
    assert (result.stdout, result.stderr, len(events_api.lines)) == ("True\n", "", 10)


@pytest.mark.parametrize(
    ("destination", "start_code"),
    [
        ("read_kafka_records", "delivery.start_delivery(tokenbook.settings.resolve_settings())"),
        ("events_api", "tokenbook.init(enforce_budgets=True, token='dummy')"),
    ],
)
def test_no_module_is_imported_on_a_background_thread(processes, request, destination, start_code):
    """A greenlet that waited for such an import would end its host with `LoopExit`."""
    request.getfixturevalue(destination)
    code = f"""
        get_thread_id = gevent.monkey.get_original("_thread", "get_ident")
        main_thread_id = get_thread_id()
        sys.addaudithook(lambda name, args: name == "import" and get_thread_id() != main_thread_id and print(args[0]))
        {start_code}
        assert tokenbook.flush(60)
        emit_calls()
        assert tokenbook.flush(60)
    """
    assert run_with_gevent(processes, code).stdout == ""
