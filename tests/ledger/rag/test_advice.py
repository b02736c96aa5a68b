"""Each predicted saving is compared with the fake provider's bills before and after the change."""

from decimal import Decimal

import pytest

from tests.ledger.rag.traffic import CLAUDE, GPT, TrafficSimulator, build_block, build_message, generate_text
from tests.support.ledger import make_usage_event, store_usage_events
from tokenbook_ledger.rag import samples, settings
from tokenbook_ledger.rag.advice import generate_advice
from tokenbook_ledger.reporting.usage import UsageQuery

FOR_EACH_PROVIDER = pytest.mark.parametrize("provider_model", [GPT, CLAUDE], ids=["openai", "anthropic"])


def compute_advice(db, *simulators):
    store_usage_events(db, [event for simulator in simulators for event in simulator.events])
    return {entry.kind: entry for entry in generate_advice(db, UsageQuery(), load_by_k=list)}


def assert_predicted_saving(entry, before, after, tolerance="0.1"):
    assert before.billed_usd > after.billed_usd
    assert entry.estimated_saving_usd == pytest.approx(before.billed_usd - after.billed_usd, rel=Decimal(tolerance))


def simulate_questions(provider_model, system, count=30, **options):
    traffic = TrafficSimulator(provider_model)
    for number in range(count):
        traffic.send_request(
            system(number) if callable(system) else system,
            [build_message("user", generate_text(60, number))],
            **options,
        )
    return traffic


@FOR_EACH_PROVIDER
def test_chunks_before_history_get_reorder_advice(db, provider_model):
    before = TrafficSimulator(provider_model).simulate_conversations(chunks_first=True)
    after = TrafficSimulator(provider_model).simulate_conversations()
    entry = compute_advice(db, before)["reorder"]
    assert entry.evidence.changing == "chunks"
    assert_predicted_saving(entry, before, after)


@FOR_EACH_PROVIDER
def test_well_ordered_apps_get_no_advice_even_when_chunks_recur(db, provider_model):
    apps = [
        TrafficSimulator(provider_model, feature=str(corpus)).simulate_conversations(corpus_size=corpus)
        for corpus in (5, 500)
    ]
    assert compute_advice(db, *apps) == {}


def test_no_reorder_advice_when_recurring_chunks_are_cheaper_first(db):
    def simulate_traffic(chunks_first):
        simulator = TrafficSimulator()
        for number in range(40):
            chunk = generate_text(3000, number % 3)
            history = [generate_text(100, f"{number // 4} {turn}") for turn in range(number % 4 * 2)]
            texts = [chunk, *history] if chunks_first else [*history, chunk]
            simulator.send_request(
                generate_text(1500, "s"), [build_message("user", text) for text in (*texts, "Why?")], chunks=[chunk]
            )
        return simulator

    assert simulate_traffic(True).billed_usd < simulate_traffic(False).billed_usd
    assert compute_advice(db, simulate_traffic(True)) == {}


def test_a_sliding_window_history_gets_no_advice(db):
    traffic = TrafficSimulator().simulate_conversations(turns=24, conversations=2, history_limit=14)
    assert compute_advice(db, traffic) == {}


def test_the_saving_is_extrapolated_from_sampled_conversations(db):
    before = TrafficSimulator().simulate_conversations(chunks_first=True, conversations=16, sample_interval=4)
    after = TrafficSimulator().simulate_conversations(conversations=16)
    assert_predicted_saving(compute_advice(db, before)["reorder"], before, after)


def test_the_saving_is_extrapolated_from_the_latest_calls(db, monkeypatch):
    monkeypatch.setattr(samples, "_MAX_TOTAL_CALLS", 24)
    before = TrafficSimulator().simulate_conversations(chunks_first=True, conversations=10)
    entry = compute_advice(db, before)["reorder"]
    assert entry.sample_size == 12
    assert_predicted_saving(entry, before, TrafficSimulator().simulate_conversations(conversations=10))


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_timestamp_at_the_start_of_the_system_prompt_gets_reorder_advice(db, separator):
    stable = generate_text(3000, "system").replace("\n", separator)
    before = simulate_questions(GPT, lambda number: f"It is 12:{number:02}.{separator}{stable}")
    after = simulate_questions(GPT, lambda number: f"{stable}{separator}It is 12:{number:02}.")
    entry = compute_advice(db, before)["reorder"]
    assert entry.evidence.changing == "system"
    assert_predicted_saving(entry, before, after)


def test_a_stable_prefix_without_a_breakpoint(db):
    before, after = (simulate_questions(CLAUDE, [build_block(generate_text(3000, "s"), ttl)]) for ttl in (None, "5m"))
    advice = compute_advice(db, before)
    assert list(advice) == ["missing_breakpoint"]
    assert_predicted_saving(advice["missing_breakpoint"], before, after)


@FOR_EACH_PROVIDER
def test_a_prefix_under_the_minimum(db, provider_model):
    before, after = (
        simulate_questions(provider_model, [build_block(generate_text(size, "s"), "5m")]) for size in (900, 1030)
    )
    advice = compute_advice(db, before)
    assert list(advice) == ["short_prefix"]
    assert advice["short_prefix"].evidence.minimum_tokens == 1024
    assert_predicted_saving(advice["short_prefix"], before, after)


def test_the_stored_minimum_overrides_the_built_in_minimum(db):
    settings.save_settings(db, '[[cache]]\nmodel = "GPT-5*"\nminimum_tokens = 2000', "test")
    advice = compute_advice(db, simulate_questions(GPT, generate_text(900, "s")))
    assert advice["short_prefix"].evidence.minimum_tokens == 2000


def test_call_intervals_within_the_long_lifetime_get_expiry_advice(db):
    before, after = (
        simulate_questions(CLAUDE, [build_block(generate_text(3000, "s"), ttl)], delay_seconds=600)
        for ttl in ("5m", "1h")
    )
    advice = compute_advice(db, before)
    assert list(advice) == ["expired_cache", "unread_cache_writes"]
    assert advice["expired_cache"].evidence.median_gap_minutes == 10
    assert_predicted_saving(advice["expired_cache"], before, after)


def test_the_long_lifetime_is_recognised(db):
    traffic = simulate_questions(CLAUDE, [build_block(generate_text(3000, "s"), "1h")], delay_seconds=600)
    assert compute_advice(db, traffic) == {}


def test_expiry_without_a_long_lifetime_and_its_monthly_saving(db):
    before, after = (
        simulate_questions(GPT, generate_text(3000, "s"), count=31, delay_seconds=gap) for gap in (4 * 3600, 60)
    )
    entry = compute_advice(db, before)["expired_cache"]
    assert_predicted_saving(entry, before, after)
    five_day_saving = entry.estimated_saving_usd
    assert entry.estimated_saving_per_month_usd == pytest.approx(five_day_saving * 6, rel=Decimal("0.001"))


def test_a_breakpoint_after_the_chunks_causes_unread_writes(db):
    def simulate_traffic(ttl):
        simulator = TrafficSimulator(CLAUDE)
        for number in range(30):
            chunk = generate_text(2000, number)
            simulator.send_request(
                [build_block(generate_text(1500, "s"), "5m")],
                [build_message("user", f"{chunk}\nWhy?", ttl)],
                chunks=[chunk],
            )
        return simulator

    advice = compute_advice(db, simulate_traffic("5m"))
    assert list(advice) == ["unread_cache_writes"]
    assert_predicted_saving(advice["unread_cache_writes"], simulate_traffic("5m"), simulate_traffic(None))


def test_writes_read_by_unsampled_calls_are_not_reported_as_unread(db):
    traffic = TrafficSimulator(CLAUDE)
    for number in range(60):
        system = [build_block(generate_text(2000, number // 3), "5m")]
        traffic.send_request(
            system, [build_message("user", generate_text(40, number))], weight=None if number % 4 else 4
        )
    assert "unread_cache_writes" not in compute_advice(db, traffic)


def test_history_that_grows_without_bound(db):
    traffic = TrafficSimulator().simulate_conversations(turns=20, conversations=2)
    entry = compute_advice(db, traffic)["unbounded_history"]
    assert entry.evidence.longest_messages == 39
    assert entry.estimated_saving_usd > 0


def test_tools_that_are_never_called(db):
    tools = [{"name": name, "description": generate_text(150, name)} for name in ("search", "refund", "escalate")]
    before, after = (simulate_questions(GPT, None, tools=offered, called={"refund"}) for offered in (tools, tools[1:2]))
    entry = compute_advice(db, before)["unused_tools"]
    assert entry.evidence.positions == [1, 3]
    assert_predicted_saving(entry, before, after)


def test_no_tool_is_reported_as_unused_when_tool_calls_are_unknown(db):
    tools = [{"name": "search", "description": generate_text(150, "t")}]
    assert compute_advice(db, simulate_questions(GPT, None, tools=tools, called=None)) == {}


def test_no_output_cap(db):
    traffic = simulate_questions(GPT, None, count=39, max_tokens=None)
    traffic.send_request(None, [build_message("user", "Go on.")], max_tokens=None, output=10_200)
    entry = compute_advice(db, traffic)["no_output_cap"]
    assert (entry.evidence.suggested_cap, entry.estimated_saving_usd) == (200, Decimal("0.14"))


def test_advice_is_ranked_by_saving_and_an_unpriced_model_has_no_saving(db):
    small, large = (
        TrafficSimulator(feature=f"f{n}").simulate_conversations(chunks_first=True, conversations=n) for n in (2, 5)
    )
    unpriced = [
        event.model_copy(update={"model": "in-house"})
        for event in TrafficSimulator().simulate_conversations(chunks_first=True).events
    ]
    store_usage_events(db, small.events + unpriced + large.events)
    ranked = generate_advice(db, UsageQuery())
    assert [entry.where.get("feature") for entry in ranked] == ["f5", "f2", None]
    assert ranked[-1].estimated_saving_per_month_usd is None


def test_invalid_profiles_are_skipped(db):
    profiles = ["nonsense", "[]", '{"weight":-1}', '{"kinds":"q","sizes":[1],"hashes":"0123456789"}'] * 3
    store_usage_events(db, [make_usage_event(prompt_profile=text, estimated_question_tokens=1000) for text in profiles])
    assert generate_advice(db, UsageQuery()) == []
