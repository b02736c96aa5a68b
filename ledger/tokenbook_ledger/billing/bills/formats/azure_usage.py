"""The usage download on an Azure subscription's Invoices page. It has the export's meters, and names no currency."""

from dataclasses import replace

from tokenbook_ledger.billing.bills.formats import azure

_EXPORT_LAYOUT = azure.LAYOUTS[0]
_LABELS = frozendict(category="ServiceName", family="ServiceType", meter="ServiceResource")
_COLUMNS = replace(_EXPORT_LAYOUT.columns, labels={**_EXPORT_LAYOUT.columns.labels, **_LABELS})
LAYOUTS = (replace(_EXPORT_LAYOUT, name="Azure usage download", columns=_COLUMNS),)
