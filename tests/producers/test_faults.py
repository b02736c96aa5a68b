import logging

from tokenbook import faults


def test_an_exception_is_logged_once_with_its_location_and_without_its_message(caplog, journal):
    for _ in range(3):
        try:
            raise KeyError("sk-canary")
        except KeyError:
            faults.report_exception("a test")
    (entry,) = caplog.records
    assert entry.levelno == logging.WARNING
    assert "KeyError at " + __file__ in entry.getMessage()
    assert "canary" not in caplog.text
