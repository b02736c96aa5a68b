from tests.producers.tap.conftest import events, get_log_messages  # noqa: F401
