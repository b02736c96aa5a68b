"""The format and the names of CSV files, without a ledger."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pytest

from tokenbook_console.api.file_names import build_content_disposition, build_file_stem
from tokenbook_console.dashboard.downloads import build_csv_response, build_streaming_csv_response
from tokenbook_ledger.periods import Period

CELLS_BY_TEXT = {
    "Müller 東京": "Müller 東京",
    "=1+1": "'=1+1",
    " @SUM(A1)": "' @SUM(A1)",
    "00123": "'00123",
    "1234567890123456789": "'1234567890123456789",
    "12e34": "'12e34",
    "4711": "4711",
    "a,b": '"a,b"',
}


def read_lines(content):
    assert content.startswith("\N{BYTE ORDER MARK}".encode())
    return content.decode("utf-8-sig").splitlines()


def test_text_is_escaped_for_a_spreadsheet_and_numbers_stay_numbers():
    constants = {"usd": Decimal("-1E-9"), "count": 10**15, "at": datetime(2026, 3, 1, 9, 30, tzinfo=UTC)}
    response = build_csv_response("x", ["=name", *constants], ({"=name": text} | constants for text in CELLS_BY_TEXT))
    assert read_lines(response.body) == [
        "'=name,usd,count,at",
        *(f"{cell},-0.000000001,1000000000000000,2026-03-01T09:30:00Z" for cell in CELLS_BY_TEXT.values()),
    ]


def test_a_streamed_file_has_the_same_cells_and_one_header():
    async def read_body(response):
        return b"".join([chunk async for chunk in response.body_iterator])

    pages = (pl.DataFrame({"name": [text]}) for text in CELLS_BY_TEXT)
    content = asyncio.run(read_body(build_streaming_csv_response("x", pages)))
    assert read_lines(content) == ["name", *CELLS_BY_TEXT.values()]


@pytest.mark.parametrize(
    ("filters", "bounds", "expected_suffix"),
    [
        (
            {"tenant": ["acme", ""], "search": ""},
            ("2026-03", "2026-04"),
            "tenant-acme-or-none_2026-03-01_to_2026-03-31",
        ),
        ({"user_id!": ["a/../b"]}, ("2026-03-01T09:30", None), "user_id-not-a-..-b_from_2026-03-01T0930Z"),
        ({}, (None, "2026-03-02"), "start_to_2026-03-01"),
    ],
)
def test_a_file_name_has_the_subject_the_filters_and_the_period(filters, bounds, expected_suffix):
    assert build_file_stem("calls", filters, Period.parse(*bounds)) == f"tokenbook-calls_{expected_suffix}"


def test_a_long_filter_is_truncated_before_the_period():
    stem = build_file_stem("calls", {"tenant": ["東" * 500]}, Period.parse("2026-03-01T09:30", "2026-03-02T09:30"))
    assert stem.endswith("東_2026-03-01T0930Z_to_2026-03-02T0930Z")
    assert len(f"{stem}.parquet".encode()) < 255


def test_user_text_in_a_file_name_cannot_end_the_header():
    expected_header = "attachment; filename=\"____x.csv\"; filename*=UTF-8''%C3%BC%22%0D%0Ax.csv"
    assert build_content_disposition('ü"\r\nx.csv') == expected_header
