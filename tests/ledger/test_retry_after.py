from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from tokenbook_ledger.retry_after import parse_retry_after


@pytest.mark.parametrize(("header", "expected"), [("0", 0), ("30", 30), (" 1.5 ", 1.5), ("601", 600), ("9" * 400, 600)])
def test_a_number_is_a_delay_in_seconds_up_to_the_maximum(header, expected):
    assert parse_retry_after(header, max_seconds=600) == expected


@pytest.mark.parametrize(("offset_seconds", "expected"), [(-300, 0), (300, pytest.approx(300, abs=10)), (3600, 600)])
def test_an_http_date_is_a_delay_between_zero_and_the_maximum(offset_seconds, expected):
    header = format_datetime(datetime.now(UTC) + timedelta(seconds=offset_seconds), usegmt=True)
    assert parse_retry_after(header, max_seconds=600) == expected


def test_an_asctime_date_is_in_utc():
    header = (datetime.now(UTC) + timedelta(seconds=300)).ctime()
    assert parse_retry_after(header, max_seconds=600) == pytest.approx(300, abs=10)


@pytest.mark.parametrize(
    "header",
    ["", "soon", "-1", "1e3", "nan", "inf", "Wed, 32 Oct 2026 07:28:00 GMT", f"Wed, 21 Oct {'9' * 30} 07:28:00 GMT"],
)
def test_an_invalid_header_gives_none(header):
    assert parse_retry_after(header, max_seconds=600) is None
