"""Describes a cause: the evidence for it, and the next step."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal

from tokenbook_ledger.billing.bills.grouping import group_by_key
from tokenbook_ledger.billing.bills.lines import ZERO
from tokenbook_ledger.billing.reconciliation.causes import GapBreakdown
from tokenbook_ledger.billing.reconciliation.cells import ModelDay
from tokenbook_ledger.billing.reconciliation.leads import find_unmetered_sources
from tokenbook_ledger.billing.reconciliation.metered import MeteredGroup
from tokenbook_ledger.billing.reconciliation.results import Cause, GapFinding, RateDifference
from tokenbook_ledger.formatting import format_count
from tokenbook_ledger.pricing.basis import BASIS_DESCRIPTIONS, UNPRICED
from tokenbook_schemas.decimals import format_plain_decimal


def build_finding(
    provider: str, account: str, cause: Cause, days: list[ModelDay], breakdown: GapBreakdown
) -> GapFinding:
    """`days` are of one model, and `breakdown` is their explained gap."""
    amount = sum(breakdown.by_day[cause].values(), ZERO)
    groups = [group for model_day in days for group in model_day.metered]
    leads = rates = fallbacks = None
    match cause:
        case Cause.UNMETERED:
            sources = find_unmetered_sources(days, breakdown.by_day[cause])
            leads = list(sources)
            detail = " ".join(sources.values()) or "The bill has usage that the ledger lacks."
            next_step = "Find the program that makes these calls, and add tokenbook.init() or use `tokenbook run`."
        case Cause.MISSING_USAGE:
            call_count = sum(group.unreported_calls for group in groups)
            detail = f"{format_count(call_count, 'call')} cancelled, timed out or otherwise left without full usage."
            next_step = "Find the affected features with `tokenbook report --by feature,status,usage_state`."
        case Cause.UNPRICED:
            call_count = sum(group.calls for group in groups if group.unpriced or group.partly_unpriced)
            detail = f"{format_count(call_count, 'call')} metered without a price."
            next_step = "Add the price to your rate card, and price these calls with `tokenbook rates reprice`."
        case Cause.WRONG_RATE:
            token_classes = sorted({cell.token_class for cell, _ in breakdown.mispriced_cells})
            rates = [_compute_rate_difference(token_class, breakdown) for token_class in token_classes]
            flagged_groups = _find_flagged_groups(groups, abs(amount))
            fallbacks = list(flagged_groups)
            tiers = sorted({group.tier for group in flagged_groups.get("tier_fallback", ()) if group.tier})
            detail = _describe_wrong_rates(rates, breakdown) + _describe_price_flags(flagged_groups, tiers)
            detail += "".join(_describe_tier_rates(tiers, breakdown))
            rate = f'a [[rate]] with tier = "{tiers[0]}"' if tiers else "the bill's rate to your rate card"
            next_step = f"Add {rate}, and re-price the period with `tokenbook rates reprice`."
        case Cause.TIMING:
            detail = "Batches, calls just before midnight, or hours that the export omits, are on another day's bill."
            next_step = "Reconcile the adjacent days too: the amount should appear there with the opposite sign."
        case Cause.FEES:
            detail = "A charge that no call causes."
            next_step = "Nothing to meter. `tokenbook close` allocates it, or tokenbook.record() can name its tenant."
        case Cause.OWN_KEY:
            detail = "Calls on your own upstream keys. The ledger has their cost, and the upstream provider bills it."
            next_step = "Nothing to fix here. On the upstream provider's bill, this amount appears as unmetered."
        case Cause.PROVISIONAL:
            detail = "Metered on days that the provider had not finalised."
            next_step = "Import the bill again after the provider has finalised these days."
        case Cause.ROUNDING:
            detail = "Within the bill's rounding error."
            next_step = "Nothing to fix. Exports with more decimals, such as the admin APIs', remove it."
        case Cause.UNEXPLAINED if amount < 0:
            detail = "The ledger has more than the bill."
            next_step = "Check --account and the export's filters and dates, and look for free or discounted usage."
        case Cause.UNEXPLAINED:
            detail = "The bill is higher. Without token counts, the cause could be a wrong rate or unmetered calls."
            next_step = "Import the token export together with the cost export."
    return GapFinding(
        cause=cause,
        provider=provider,
        account=account,
        model=days[0].model,
        usd=amount if days[0].in_usd else None,
        tokens=None if days[0].in_usd else int(amount),
        detail=detail,
        next_step=next_step,
        leads=leads,
        rates=rates,
        fallbacks=fallbacks,
    )


def _compute_rate_difference(token_class: str, breakdown: GapBreakdown) -> RateDifference:
    cells = [(cell, ratio) for cell, ratio in breakdown.mispriced_cells if cell.token_class == token_class]
    tokens = sum(cell.metered_tokens - cell.unpriced_tokens for cell, _ in cells)
    metered_usd = sum((cell.metered for cell, _ in cells), ZERO)
    implied_usd = sum((cell.metered * ratio for cell, ratio in cells), ZERO)
    return RateDifference(
        token_class=token_class,
        metered_usd_per_million=round(metered_usd / tokens * 10**6, 4) if tokens else None,
        implied_usd_per_million=round(implied_usd / tokens * 10**6, 4) if tokens else None,
        ratio=round(implied_usd / metered_usd, 4),
    )


def _find_flagged_groups(groups: Sequence[MeteredGroup], gap_usd: Decimal) -> dict[str, list[MeteredGroup]]:
    """Return the groups by price flag, for each flag whose calls cost enough to explain `gap_usd`."""
    flags = sorted({flag for group in groups for flag in group.fallbacks if UNPRICED not in flag})
    by_flag = {flag: [group for group in groups if flag in group.fallbacks] for flag in flags}
    return {flag: by_flag[flag] for flag in flags if sum(group.cost_usd for group in by_flag[flag]) * 2 >= gap_usd}


def _describe_wrong_rates(rates: Sequence[RateDifference], breakdown: GapBreakdown) -> str:
    has_token_counts = all(cell.token_count_lines for cell, _ in breakdown.mispriced_cells)
    prefix = "For the same tokens, the bill implies" if has_token_counts else "The bill's amounts imply"
    return f"{prefix} {'; '.join(map(_format_rate_difference, rates))}."


def _describe_tier_rates(tiers: list[str], breakdown: GapBreakdown) -> Iterator[str]:
    """The implied rate is a mean over all tiers, so give the bill's rate for each of `tiers` too."""
    lines = [line for cell, _ in breakdown.mispriced_cells for line in cell.lines if line.tier in tiers and line.tokens]
    for (tier, token_class), group in sorted(group_by_key(lines, lambda line: (line.tier, line.token_class)).items()):
        rate = sum((line.cost_usd for line in group), ZERO) * 10**6 / sum(line.tokens or 0 for line in group)
        unit = f"{token_class.replace('_', ' ')} tokens".strip()
        yield f" The bill's {tier} rate is ${format_plain_decimal(round(rate, 4))} per million {unit}."


def _describe_price_flags(flagged_groups: Mapping[str, list[MeteredGroup]], fallback_tiers: list[str]) -> str:
    text = ""
    for flag, groups in flagged_groups.items():
        noun = f"{' or '.join(fallback_tiers)} call".strip() if flag == "tier_fallback" else "call"
        calls = format_count(sum(group.calls for group in groups), noun)
        text += f" The price of {calls} is flagged {flag}: {BASIS_DESCRIPTIONS[flag]}"
    return text


def _format_rate_difference(rate: RateDifference) -> str:
    if not rate.token_class or rate.implied_usd_per_million is None or rate.metered_usd_per_million is None:
        return f"{format_plain_decimal(rate.ratio)} times the ledger's price"
    implied, metered = map(format_plain_decimal, (rate.implied_usd_per_million, rate.metered_usd_per_million))
    return f"${implied} per million {rate.token_class.replace('_', ' ')} tokens, where the ledger uses ${metered}"
