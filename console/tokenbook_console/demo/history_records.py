"""Generates the history's records, and counts the tokens that Anthropic would bill for them."""

import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from typing import Any
from uuid import UUID

from tokenbook_console.demo import history_app
from tokenbook_console.demo.billing import TokenCounts
from tokenbook_console.demo.history_agents import generate_agent_calls
from tokenbook_console.demo.history_app import Feature, UserSession
from tokenbook_console.demo.history_prompts import Segment, SegmentCache, build_prompt, build_segment_fields
from tokenbook_schemas.notices import NOTICE_KEY

type Record = dict[str, Any]

_EMBEDDING_FIELDS = {"provider": "azure", "model": "text-embedding-3-small", "operation": "embeddings"}
_PINECONE_FIELDS = {"provider": "pinecone", "model": ""}
_SELF_HOSTED_PROVIDER = "llm.internal.example"
_SAMPLE_INTERVAL = 3
_NEW_PROMPT_DAYS, _NEW_MODEL_DAYS, _OUTAGE_DAYS_AGO = 20, 5, 12
_REFUSAL_DAYS = 3
_NEW_PROMPT_FEATURES = (history_app.HELP_CENTER, history_app.RESEARCH_AGENT)
_MAX_SESSION_DURATION = timedelta(minutes=15)


class HistoryGenerator:
    def __init__(self, now: datetime, seed: int = 1) -> None:
        self.anthropic_tokens: dict[tuple[date, str], Counter[str]] = defaultdict(Counter)
        """By day and model, keyed by `TokenCounts` field. Includes the unreported tokens of cancelled streams."""
        self._now = now
        self._rng = random.Random(seed)
        self._cache = SegmentCache()

    def generate_day(self, midnight: datetime) -> list[Record]:
        records = list(self._generate_indexing_events(midnight)) if midnight.weekday() == 6 else []
        for session in history_app.generate_sessions(midnight, self._now, self._rng):
            if session.start + _MAX_SESSION_DURATION < self._now:
                records += self._generate_session_records(session)
        calls = generate_agent_calls(midnight, (self._now - midnight).days)
        records += [self._build_event(timestamp, fields) for timestamp, fields in calls]
        records += self._generate_refusals(midnight)
        return [record for record in records if record["ts"] < self._now]

    def build_malformed_record(self) -> Record:
        """Return an event whose token count is a string, which becomes a dead letter."""
        timestamp = self._now - timedelta(days=3)
        labels = {"service": "legacy-importer", "tenant": "globex"}
        return self._build_event(timestamp, _EMBEDDING_FIELDS | labels, billed_input_tokens="1,204")

    def _generate_indexing_events(self, midnight: datetime) -> Iterator[Record]:
        labels = {"service": "indexer", "feature": "corpus", "step": "index", "index_version": f"docs-{midnight:%m%d}"}
        embed, upsert = labels | _EMBEDDING_FIELDS, labels | _PINECONE_FIELDS | {"category": "vector_upsert"}
        for batch in range(120):
            timestamp = midnight + timedelta(hours=2, seconds=batch * 20)
            tenant = ("acme", "globex", "acme", "initech", "umbrella")[batch % 5]
            tokens = self._rng.randint(240_000, 290_000)
            yield self._build_event(timestamp, embed, tenant=tenant, billed_input_tokens=tokens, latency_ms=4100.0)
            yield self._build_event(timestamp, upsert, tenant=tenant, billed_units={"write_units": tokens // 100})

    def _generate_refusals(self, midnight: datetime) -> Iterator[Record]:
        """One user keeps uploading a contract that is over the service's limit on input tokens."""
        if self._now - midnight < timedelta(days=_REFUSAL_DAYS):
            feature = history_app.CONTRACT_REVIEW
            call = {"provider": feature.provider, "model": feature.model, "operation": "chat", "step": "generate"}
            call |= {"tenant": "wingtip", "user_id": "wingtip-user-3", "feature": feature.name, "status": "refused"}
            for minute in range(0, 20, 4):
                timestamp = midnight + timedelta(hours=9, minutes=minute)
                yield self._build_event(
                    timestamp, call, error_type="request_limit", tags={"refused_by": "input_tokens"}
                )

    def _generate_session_records(self, session: UserSession) -> Iterator[Record]:
        rng, feature, timestamp = self._rng, session.feature, session.start
        sampled, top_k = rng.randrange(_SAMPLE_INTERVAL) == 0, rng.choice(feature.top_k_choices)
        version = "v8" if session.days_ago < _NEW_PROMPT_DAYS and feature in _NEW_PROMPT_FEATURES else "v7"
        history: list[Segment] = []
        for _ in range(rng.randint(feature.max_turns // 2 or 1, feature.max_turns)):
            trace_id = f"ans_{rng.getrandbits(48):012x}"
            labels = {"tenant": session.tenant, "user_id": session.user_id, "trace_id": trace_id}
            labels |= {"feature": feature.name, "workflow": feature.workflow, "prompt_version": version}
            segments = build_prompt(feature, version, history, top_k, rng)
            yield from self._generate_retrieval_events(session, timestamp, labels, segments[-1].tokens)
            output_tokens = round(feature.output_tokens * rng.lognormvariate(-0.1, 0.45))
            output_tokens = min(output_tokens, feature.output_tokens * 4)
            call_time = timestamp + timedelta(seconds=1)
            *failed_events, last_event = self._generate_attempts(session, call_time, labels, segments, output_tokens)
            last_event["tags"] = {"k": str(top_k), "chunk_size": str(feature.chunk_tokens)}
            if sampled and last_event["status"] == "ok":
                last_event |= build_segment_fields(feature, segments, _SAMPLE_INTERVAL, rng)
            yield from (*failed_events, last_event)
            timestamp += timedelta(milliseconds=last_event["latency_ms"], seconds=rng.uniform(10, 50))
            if last_event["status"] == "ok" and rng.random() < 0.3:
                correct = rng.random() < (0.84 if top_k == 12 else 0.88)
                notice = {NOTICE_KEY: "outcome", "trace_id": trace_id, "correct": correct}
                yield self._build_record(timestamp, notice)
            history += [segments[-1]._replace(kind="h"), Segment("h", f"reply {trace_id}", output_tokens)]

    def _generate_retrieval_events(
        self, session: UserSession, timestamp: datetime, labels: Record, question_tokens: int
    ) -> Iterator[Record]:
        embed = labels | _EMBEDDING_FIELDS | {"step": "embed"}
        latency_ms = self._sample_latency_ms(110)
        yield self._build_event(timestamp, embed, billed_input_tokens=question_tokens, latency_ms=latency_ms)
        timestamp += timedelta(milliseconds=250)
        units = {"read_units": self._rng.randint(5, 40)}
        search = labels | _PINECONE_FIELDS | {"category": "vector_search", "step": "retrieve"}
        yield self._build_event(timestamp, search, billed_units=units, latency_ms=self._sample_latency_ms(45))
        if session.feature in (history_app.DOC_SEARCH, history_app.CONTRACT_REVIEW):
            # The demo's rate card has no rate for the newer model, which is therefore unpriced.
            model = "qwen3-reranker-8b" if session.days_ago < _NEW_MODEL_DAYS else "bge-reranker-v2-m3"
            rerank = {"provider": _SELF_HOSTED_PROVIDER, "model": model, "operation": "rerank", "step": "rerank"}
            timestamp += timedelta(seconds=0.2)
            tokens, latency_ms = session.feature.chunk_tokens * 30, self._sample_latency_ms(240)
            yield self._build_event(timestamp, labels | rerank, billed_input_tokens=tokens, latency_ms=latency_ms)

    def _generate_attempts(
        self, session: UserSession, timestamp: datetime, labels: Record, segments: list[Segment], output_tokens: int
    ) -> Iterator[Record]:
        rng, feature = self._rng, session.feature
        call = labels | {"provider": feature.provider, "model": feature.model, "operation": "chat", "step": "generate"}
        call |= {"call_id": f"{rng.getrandbits(64):016x}", "streamed": True}
        in_outage = feature.provider == "anthropic" and int(session.days_ago) == _OUTAGE_DAYS_AGO
        for attempt in (1, 2, 3):
            if rng.random() > (0.35 if in_outage else 0.02):
                response = self._build_response_fields(feature, timestamp, segments, output_tokens)
                yield self._build_event(timestamp, call | response, attempt=attempt)
                return
            status, error_type = (529, "overloaded_error") if in_outage else (429, "rate_limit_error")
            error_fields = {"status": "error", "http_status": status, "error_type": error_type}
            latency_ms = self._sample_latency_ms(180)
            yield self._build_event(timestamp, call | error_fields, latency_ms=latency_ms, attempt=attempt)
            timestamp += timedelta(seconds=attempt)

    def _build_response_fields(
        self, feature: Feature, timestamp: datetime, segments: list[Segment], output_tokens: int
    ) -> Record:
        cancelled = self._rng.random() < 0.04
        generated_tokens = output_tokens // 2 if cancelled else output_tokens
        tokens = self._cache.process_prompt(feature, segments, timestamp)._replace(output=generated_tokens)
        ttft_ms = self._sample_latency_ms(400 + tokens.uncached / 40)
        response: Record = {"http_status": 200, "ttft_ms": ttft_ms, "latency_ms": ttft_ms + tokens.output * 11}
        if feature.provider == "anthropic":
            self.anthropic_tokens[timestamp.date(), feature.model].update(tokens._asdict())
        if not cancelled:
            return response | _build_billed_fields(tokens)
        estimated_tokens = round(tokens.output * self._rng.uniform(0.9, 1))
        response |= {"status": "cancelled", "estimated_output_tokens": estimated_tokens}
        if feature.provider == "anthropic":  # its first stream event reports the input tokens
            return response | _build_billed_fields(tokens._replace(output=1)) | {"usage_state": "partial"}
        return response | {"estimated_input_tokens": tokens.input}

    def _build_event(self, timestamp: datetime, base_fields: Record, **fields: object) -> Record:
        defaults = {"status": "ok", "service": history_app.SERVICE, "environment": "production"}
        return self._build_record(timestamp, defaults | base_fields | fields)

    def _build_record(self, timestamp: datetime, fields: Record) -> Record:
        return {"event_id": UUID(int=self._rng.getrandbits(128), version=4), "ts": timestamp} | fields

    def _sample_latency_ms(self, median_ms: float) -> float:
        return round(median_ms * self._rng.lognormvariate(0, 0.3), 1)


def _build_billed_fields(tokens: TokenCounts) -> Record:
    return {
        "billed_input_tokens": tokens.input,
        "billed_cache_read_tokens": tokens.cache_read,
        "billed_cache_write_tokens": tokens.cache_write,
        "billed_output_tokens": tokens.output,
    }
