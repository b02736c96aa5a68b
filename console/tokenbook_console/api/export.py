"""Streams the ledger as a file."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from tokenbook_console.api.context import Db, TenantReader
from tokenbook_console.api.errors import describe_errors
from tokenbook_console.api.file_names import build_content_disposition, build_file_stem
from tokenbook_console.api.usage import RequestedUsageQuery
from tokenbook_ledger.errors import UserError
from tokenbook_ledger.reporting.export import generate_export
from tokenbook_ledger.reporting.export_format import ExportFormat

router = APIRouter(tags=["bills"])

_MEDIA_TYPES = frozendict(csv="text/csv", parquet="application/vnd.apache.parquet")


@router.get(
    "/v1/export",
    response_class=StreamingResponse,
    responses={
        200: {"content": {media_type: {} for media_type in _MEDIA_TYPES.values()}},
        **describe_errors({400: "An unknown field, an invalid period, or `group_by` or `limit`."}),
    },
)
def export_ledger(
    _: TenantReader,
    db: Db,
    query: RequestedUsageQuery,
    export_format: Annotated[ExportFormat, Query(alias="format")] = ExportFormat.csv,
) -> StreamingResponse:
    """Events as CSV or Parquet, or daily totals with FOCUS columns. The period and filters are those of `/v1/usage`."""
    if query.group_by or query.limit:
        raise UserError("An export does not accept `group_by` or `limit`. Use /v1/usage instead.")
    query = replace(query, filters={name: values for name, values in query.filters.items() if name != "format"})
    suffix = "parquet" if export_format == ExportFormat.parquet else "csv"
    subject = "focus" if export_format == ExportFormat.focus else "calls"
    file_name = f"{build_file_stem(subject, query.filters, query.period)}.{suffix}"
    headers = {"content-disposition": build_content_disposition(file_name)}
    chunks = generate_export(db, query, export_format)
    return StreamingResponse(chunks, headers=headers, media_type=_MEDIA_TYPES[suffix])
