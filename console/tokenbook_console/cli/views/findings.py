"""Prints the findings of runs."""

from collections.abc import Sequence

from tokenbook_console.terminal.output import print_line
from tokenbook_ledger.formatting import format_amount, format_count
from tokenbook_ledger.runs.findings_results import RunFinding, RunFindings


def print_findings(report: RunFindings) -> None:
    """Print the findings of a period."""
    runs = format_count(report.examined_runs, "examined run")
    since = f" since {report.default_from:%Y-%m-%d}" if report.default_from else ""
    print_line(f"{'Findings' if report.findings else 'No loop, uncached history or fan-out'} in {runs}{since}.")
    print_finding_list(report.findings, report.notes, show_run=True)


def print_finding_list(findings: Sequence[RunFinding], notes: Sequence[str], *, show_run: bool) -> None:
    for rank, finding in enumerate(findings, 1):
        labels = {"trace_id": finding.trace_id if show_run else "", "agent": finding.agent, "tool": finding.tool}
        print_line()
        print_line(f"{rank}. {finding.title}: {_format_saving(finding)}")
        if any(labels.values()):
            print_line(f"   {', '.join(f'{name}={value}' for name, value in labels.items() if value)}")
        print_line(f"   {finding.because}")
        print_line(f"   Fix: {finding.advice}")
    if findings and notes:
        print_line()
    for note in notes:
        print_line(f"Note: {note}.")


def _format_saving(finding: RunFinding) -> str:
    calls = format_count(finding.affected_calls, "call")
    if finding.estimated_saving_usd is None:
        return f"the saving on {calls} is unknown."
    caveats = ", not counting unknown cost" * finding.saving_is_partial
    caveats += ", at an approximate price" * finding.saving_is_approximate
    return f"an estimated ~{format_amount(finding.estimated_saving_usd)} was avoidable in {calls}{caveats}."
