from tests.console.otlp.conftest import drain_topic

__all__ = ["drain_topic"]
