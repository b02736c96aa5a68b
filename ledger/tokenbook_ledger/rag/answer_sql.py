"""The SQL statements that aggregate the rows of `answer_sources` into answers, and answers into groups."""

from collections.abc import Sequence

from tokenbook_ledger.rag.answer_sources import COUNT_COLUMNS, TOTAL_COLUMNS, AnswerSource, build_source
from tokenbook_ledger.reporting.dimensions import QueryBinder
from tokenbook_ledger.reporting.usage import UsageQuery
from tokenbook_schemas.rag_settings import RagSettings

MODEL_LINES = ("embedding", "rerank", "generation")
OTHER_LINE = "other"
MAX_ROWS = 10_000
_MASK_COLUMNS = ("lines", "partial_lines", "categories", "has_model")


def build_statement(
    binder: QueryBinder, query: UsageQuery, breakdowns: list[list[str]], lines: Sequence[str], settings: RagSettings
) -> str:
    """Group by `kind` (answer, indexing or untraced), `owner` (workflow or index version) and `breakdown`.

    `breakdown` is a tuple of a one-based index into `breakdowns` and the values of those dimensions. Index 0 is the
    owner's total. Sets of lines and steps are bit masks, so that each answer takes a small, fixed amount of memory.
    """
    labels = list(dict.fromkeys(["workflow", "index_version", *(name for names in breakdowns for name in names)]))
    source, steps = build_source(binder, query, labels), settings.step_names
    breakdown_tuples = [
        f"({number}, [{', '.join(f'value_{labels.index(name)}' for name in breakdown)}])"
        for number, breakdown in enumerate(breakdowns, 1)
    ]
    masks = {name: sum(1 << steps.index(step) for step in set(item.steps)) for name, item in settings.workflows.items()}
    expected_step_bits = _build_lookup_sql(binder, "cityHash64(value_0)", masks)
    costs = [f"cost_{index}" for index in range(len(lines))]
    units_sql = _build_units_sql(binder, query, source, len(labels), _build_measures(binder, lines, steps))
    outcomes_sql = f"""
        SELECT cityHash64(trace_id) AS unit, true AS is_judged, argMax(correct, (ts, event_id)) AS is_correct
        FROM outcome_notices WHERE {source.outcome_condition} GROUP BY unit"""
    summed = (*COUNT_COLUMNS, *costs)
    groups_sql = f"""
        WITH multiIf(kind_of_unit = 'corpus' OR has_only_embeds AND value_1 != '' AND {expected_step_bits} = 0,
                'indexing', kind_of_unit = 'untraced', 'untraced', 'answer') AS kind,
            bitAnd({expected_step_bits}, bitNot(step_bits)) AS missing_step_bits
        SELECT kind, {", ".join(f"value_{index}" for index in range(len(labels)))},
            sum(answer_count) AS answers, sumIf(answer_count, missing_step_bits != 0) AS incomplete_answers,
            groupBitOr(missing_step_bits) AS missing_steps,
            sum(unit_judged_answers + is_judged) AS judged_answers,
            sum(unit_correct_answers + is_correct) AS correct_answers,
            sum(unit_judged_cost) + sumIf({" + ".join(f"unit_{name}" for name in costs)}, is_judged) AS judged_cost,
            {", ".join(f"sum(unit_{name}) AS {name}" for name in summed)},
            {", ".join(f"groupBitOr(unit_{name}) AS {name}" for name in _MASK_COLUMNS)},
            min(started_at) AS first_ts, max(last_started_at) AS last_ts
        FROM ({units_sql}) AS units LEFT JOIN ({outcomes_sql}) AS outcomes USING unit GROUP BY ALL"""
    summed = (*COUNT_COLUMNS, *TOTAL_COLUMNS, "incomplete_answers")
    return f"""
        {source.with_clause}
        SELECT kind, multiIf(kind = 'answer', value_0, kind = 'indexing', value_1, '') AS owner, breakdown,
            [{", ".join(f"sum({name})" for name in costs)}] AS costs,
            {", ".join(f"sum({name}) AS {name}" for name in summed)},
            {", ".join(f"groupBitOr({name}) AS {name}" for name in (*_MASK_COLUMNS, "missing_steps"))},
            min(first_ts) AS first_ts, max(last_ts) AS last_ts
        FROM ({groups_sql}) ARRAY JOIN [{", ".join(["(0, emptyArrayString())", *breakdown_tuples])}] AS breakdown
        WHERE breakdown.1 = 0 OR kind = 'answer' AND arrayExists(value -> value != '', breakdown.2)
        GROUP BY kind, owner, breakdown ORDER BY breakdown.1, answers DESC, owner, breakdown LIMIT {MAX_ROWS + 1}"""


def build_traffic_sql(binder: QueryBinder, query: UsageQuery) -> str:
    """Select the answers that have a k, in groups that lie within one hour. `key` is their workflow and k."""
    source = build_source(binder, query, ["workflow", "tags.k"], is_exact=False)
    return f"""
        {source.with_clause}
        SELECT (value_0, value_1) AS key, started_at, last_started_at, answer_count
        FROM ({_build_units_sql(binder, query, source, 2, [])}) WHERE value_1 != '' AND answer_count > 0"""


def _build_units_sql(
    binder: QueryBinder, query: UsageQuery, source: AnswerSource, label_count: int, measures: Sequence[str]
) -> str:
    """Select a row for each trace, each sealed total, each index version, and one for the other untraced events."""
    # The hash breaks ties in time as the view `answer_parts_live` does.
    values = [
        f"argMaxIf(label_{index}, bitShiftLeft(toUInt64(label_us_{index}), 12)"
        f" + bitShiftRight(toUInt32(cityHash64(label_{index})), 20), label_{index} != '') AS value_{index}"
        for index in range(label_count)
    ]
    return f"""
        SELECT unit, any(unit_kind) AS kind_of_unit, {", ".join([*values, *measures])},
            kind_of_unit = 'trace' AND sum(row_answers) = 0 AS is_one_trace,
            sum(row_answers) + is_one_trace AS answer_count,
            min(row_start) AS started_at, if(is_one_trace, started_at, max(row_end)) AS last_started_at
        FROM ({source.rows_sql}) GROUP BY unit
        HAVING {binder.build_period_condition("started_at", query.period.start, query.period.end)}
            AND max(matches_filters)"""


def _build_measures(binder: QueryBinder, lines: Sequence[str], steps: Sequence[str]) -> list[str]:
    """An event fulfils the expected steps that name its step, its category or its line item."""
    is_partial, is_model = "bitTest(item, 0)", "bitTest(item, 1)"
    line_bits, step_bits = ({name: 1 << index for index, name in enumerate(names)} for names in (lines, steps))
    line_bit = _build_lookup_sql(binder, "item", line_bits, line_bits[OTHER_LINE], is_item=True)
    by_step = f"arraySum(step -> {_build_lookup_sql(binder, 'step', step_bits)}, steps)" if steps else "0"
    by_line = _build_lookup_sql(binder, "item", step_bits, is_item=True)
    return [
        *(f"sumIf(cost, {line_bit} = {bit}) AS unit_cost_{index}" for index, bit in enumerate(line_bits.values())),
        *(f"sum(row_{name}) AS unit_{name}" for name in (*COUNT_COLUMNS, *TOTAL_COLUMNS)),
        f"groupBitOr(bitOr(bitOr({by_step}, {by_line}), {is_model} * {step_bits.get('model', 0)})) AS step_bits",
        f"groupBitOr({line_bit}) AS unit_lines",
        f"groupBitOrIf({line_bit}, {is_partial}) AS unit_partial_lines",
        f"groupBitOrIf({line_bit}, NOT {is_model}) AS unit_categories",
        f"max({is_model}) AS unit_has_model",
        "min(only_embeds) AS has_only_embeds",
    ]


def _build_lookup_sql(
    binder: QueryBinder, hash_sql: str, masks: dict[str, int], default: int = 0, *, is_item: bool = False
) -> str:
    """Look up `masks` by the hash of a name. An item has that hash above its two flags."""
    if not masks:
        return f"toUInt64({default})"
    key_sql = "bitShiftLeft(cityHash64(name), 2)" if is_item else "cityHash64(name)"
    keys = f"arrayMap(name -> {key_sql}, {binder.bind_value(list(masks), 'Array(String)')})"
    values = binder.bind_value(list(masks.values()), "Array(UInt64)")
    subject = f"bitAnd({hash_sql}, bitNot(toUInt64(3)))" if is_item else hash_sql
    return f"transform({subject}, {keys}, {values}, toUInt64({default}))"
