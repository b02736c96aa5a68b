"""librdkafka's built-in broker: the real Kafka protocol with nothing to install, for disposable data."""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from typing import Self

from confluent_kafka import cimpl

_RD_KAFKA_PRODUCER = 0
_SIGNATURES: tuple[tuple[str, type | None, list[type]], ...] = (
    ("rd_kafka_conf_new", c_void_p, []),
    ("rd_kafka_conf_set", c_int, [c_void_p, c_char_p, c_char_p, c_char_p, c_size_t]),
    ("rd_kafka_new", c_void_p, [c_int, c_void_p, c_char_p, c_size_t]),
    ("rd_kafka_destroy", None, [c_void_p]),
    ("rd_kafka_mock_cluster_new", c_void_p, [c_void_p, c_int]),
    ("rd_kafka_mock_cluster_bootstraps", c_char_p, [c_void_p]),
    ("rd_kafka_mock_cluster_destroy", None, [c_void_p]),
    ("rd_kafka_mock_group_initial_rebalance_delay_ms", None, [c_void_p, c_int]),
)


@cache
def _load_librdkafka() -> ctypes.CDLL:
    # The `test.mock.num.brokers` setting starts the same broker, but only the C API disables its 3 s rebalance delay.
    library = ctypes.CDLL(cimpl.__file__)
    for name, result_type, argument_types in _SIGNATURES:
        function = getattr(library, name)
        function.restype, function.argtypes = result_type, argument_types
    return library


class BuiltinBroker:
    """A broker on loopback for any process. It runs in a thread of this process during a `with` block.

    It keeps about 5 MB per partition in memory, and silently drops the oldest records beyond that. It does not support
    CreateTopics: a topic is created with 4 partitions on first use. A new group forms immediately, but each later
    rebalance takes about the session timeout, so consumers that join and leave should set a short one.
    """

    servers: str

    def __enter__(self) -> Self:
        library = _load_librdkafka()
        error = ctypes.create_string_buffer(512)
        config = library.rd_kafka_conf_new()
        library.rd_kafka_conf_set(config, b"log_level", b"0", error, len(error))
        self._client_handle = library.rd_kafka_new(_RD_KAFKA_PRODUCER, config, error, len(error))
        if not self._client_handle:
            raise OSError(f"The built-in Kafka broker did not start: {error.value.decode()}")
        self._cluster = library.rd_kafka_mock_cluster_new(self._client_handle, 1)
        if not self._cluster:
            library.rd_kafka_destroy(self._client_handle)
            raise OSError("The built-in Kafka broker could not listen on loopback")
        library.rd_kafka_mock_group_initial_rebalance_delay_ms(self._cluster, 0)
        self.servers = library.rd_kafka_mock_cluster_bootstraps(self._cluster).decode()
        return self

    def __exit__(self, *_: object) -> None:
        _load_librdkafka().rd_kafka_mock_cluster_destroy(self._cluster)
        _load_librdkafka().rd_kafka_destroy(self._client_handle)
