from tests.stream.usage_topic import usage_topic  # noqa: F401
