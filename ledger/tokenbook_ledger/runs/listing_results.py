"""The results of a query of runs. With `unit=session`, each run in them is a session."""

from decimal import Decimal

from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.results import OMIT_IF_NONE, ExactDecimal, ResultModel, Timestamp
from tokenbook_ledger.runs.constants import MAX_ROWS, PERCENTILES, RunUnit


class RunSums(ResultModel):
    calls: int
    billed_cost_usd: ExactDecimal
    unpriced_calls: int
    approximate_calls: int
    missing_usage_calls: int
    partial_usage_calls: int
    cost_is_partial: bool
    """Each cost, including a percentile, is a lower bound."""
    cost_is_approximate: bool
    """Some calls have a fallback price."""


class RunRow(RunSums):
    """A whole run, including its calls outside the period. A label is that of the first call that has one."""

    trace_id: str | None = OMIT_IF_NONE
    """Absent from a session."""
    session_id: str
    tenant: str
    tenant_count: int | None = OMIT_IF_NONE
    """Above 1 if tenants share the `trace_id`; the sums then cover all of them. Absent from a session."""
    agent: str
    workflow: str
    prompt_version: str
    started_at: Timestamp
    ended_at: Timestamp
    """The time of the latest call. The run may still be in progress."""
    run_count: int | None = OMIT_IF_NONE
    """Present only in a session."""
    crosses_period: bool
    """Some of its calls are outside the period."""

    @property
    def tenant_suffix(self) -> str:
        """The text that follows `tenant` if the run also has calls of other tenants."""
        return f" and {self.tenant_count - 1:,} more" if self.tenant_count and self.tenant_count > 1 else ""


class RunDistribution(RunSums):
    """A percentile is the smallest value of a run that at least that share of the runs does not exceed."""

    count: int
    crossing_count: int
    """The number of runs that also have calls outside the period."""
    cost_p50_usd: ExactDecimal | None
    cost_p95_usd: ExactDecimal | None
    cost_p99_usd: ExactDecimal | None
    calls_p50: int | None
    calls_p95: int | None
    calls_p99: int | None

    @property
    def cost_percentiles(self) -> dict[int, Decimal]:
        """Empty without runs."""
        return {percent: getattr(self, f"cost_p{percent}_usd") for percent in PERCENTILES if self.count}

    @property
    def call_percentiles(self) -> dict[int, int]:
        return {percent: getattr(self, f"calls_p{percent}") for percent in PERCENTILES if self.count}


class RunGroup(RunDistribution):
    value: str


class RunBreakdown(ResultModel):
    label: str
    groups: list[RunGroup]
    """By descending cost."""
    group_count: int
    """Includes the groups that were omitted from `groups`."""

    @property
    def has_values(self) -> bool:
        return any(group.value for group in self.groups)


class RunReport(ResultModel):
    unit: RunUnit
    rows: list[RunRow]
    offset: int
    row_count: int
    """The number of rows on all pages."""
    total: RunDistribution
    breakdowns: list[RunBreakdown]
    cost_percentiles_are_rounded: bool
    """Each percentile of cost is rounded down to two significant digits. Every other figure is exact."""
    partial_reasons: list[str]
    data_through: Timestamp | None

    @property
    def columns(self) -> list[str]:
        """The fields that `rows` have, with the sums last."""
        excluded = {*(["run_count"] if self.unit == "run" else ["trace_id", "tenant_count"]), *RunSums.model_fields}
        return [*(name for name in RunRow.model_fields if name not in excluded), *RunSums.model_fields]

    @property
    def next_offset(self) -> int | None:
        end = self.offset + len(self.rows)
        return end if self.rows and end < min(self.row_count, MAX_ROWS) else None

    def describe_page(self) -> str:
        shown = f"{self.offset + 1:,} to {self.offset + len(self.rows):,}" if self.rows else "none"
        suffix = " at or above the minimum" if self.row_count < self.total.count else ""
        return f"Showing {shown} of {format_count(self.row_count, self.unit)}{suffix}"
