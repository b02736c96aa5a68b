from tests.producers.tap.conftest import events, get_log_messages, server  # noqa: F401
