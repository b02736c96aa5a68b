"""Simulates requests on a fake clock: the fake provider's cache bills them, and the producer's code profiles them."""

import random
from datetime import timedelta
from decimal import Decimal

from tests.support.ledger import DEFAULT_TIMESTAMP, make_usage_event
from tokenbook.prompts.profile import build_profile_fields
from tokenbook.prompts.splitter import split_prompt
from tokenbook_console.demo.billing import RATES
from tokenbook_console.demo.prompt_cache import PromptCache, parse_prompt_blocks

GPT, CLAUDE = ("openai", "gpt-5.2"), ("anthropic", "claude-sonnet-5")
_VOCABULARY = "the a of customer order refund policy within days shipping account support please which return is to and"
_WORDS = _VOCABULARY.split()


def generate_text(token_count, seed):
    """Return about `token_count` tokens by the fake provider's count, in lines of 12 words."""
    rng = random.Random(seed)
    text = "".join(" ".join(rng.choices(_WORDS, k=12)) + ".\n" for _ in range(token_count // 8 + 1))
    return text[: token_count * 4].strip()


def build_block(text, ttl=None):
    return {"type": "text", "text": text} | ({"cache_control": {"type": "ephemeral", "ttl": ttl}} if ttl else {})


def build_message(role, text, ttl=None):
    return {"role": role, "content": [build_block(text, ttl)]}


class TrafficSimulator:
    def __init__(self, provider_model=GPT, **labels):
        self.provider, self.model = provider_model
        self.labels = labels
        self.elapsed_seconds = 0
        self.events = []
        self.billed_usd = Decimal(0)
        self._cache = PromptCache(lambda: self.elapsed_seconds)

    def send_request(self, system, messages, *, chunks=(), delay_seconds=10, output=200, called=(), weight=1, **body):
        """If `weight` is None, the call is not sampled."""
        self.elapsed_seconds += delay_seconds
        body = {"system": system, "messages": messages, "max_tokens": 4000} | body
        cache = self._cache
        process_prompt = cache.process_openai_prompt if self.provider == "openai" else cache.process_anthropic_prompt
        tokens = process_prompt(self.model, parse_prompt_blocks(body))._replace(output=output)
        rates = RATES[self.provider, self.model]
        self.billed_usd += sum(count * Decimal(rate) for count, rate in zip(tokens, rates, strict=False)) / 10**6
        prompt = split_prompt(body, chunks)
        segments = weight and build_profile_fields(
            prompt, self.model, tokens.input, key=b"k", weight=weight, called=called
        )
        self.events.append(
            make_usage_event(
                provider=self.provider,
                model=self.model,
                ts=DEFAULT_TIMESTAMP + timedelta(seconds=self.elapsed_seconds),
                billed_input_tokens=tokens.input,
                billed_cache_read_tokens=tokens.cache_read,
                billed_cache_write_tokens=tokens.cache_write,
                billed_output_tokens=output,
                billed_units={"cache_write_1h_tokens": tokens.cache_write_1h} if tokens.cache_write_1h else {},
                **self.labels | (segments or {}),
            )
        )
        return self

    def simulate_conversations(
        self,
        *,
        chunks_first=False,
        turns=6,
        conversations=6,
        history_limit=None,
        ttl="5m",
        sample_interval=1,
        corpus_size=500,
    ):
        """Simulate chats over retrieved chunks. One conversation in every `sample_interval` is sampled."""
        ttl = ttl if self.provider == "anthropic" else None
        system = [build_block(generate_text(1500, "system"), ttl)]
        for number in range(conversations):
            history = []
            for turn in range(turns):
                chunk_ids = random.Random(f"{number} {turn}").sample(range(corpus_size), 3)
                chunks = [generate_text(300, chunk_id) for chunk_id in chunk_ids]
                window = history[-history_limit:] if history_limit else history
                past = [
                    build_message(role, text, ttl if position == len(window) else None)
                    for position, (role, text) in enumerate(window, 1)
                ]
                context, question = build_message("user", "\n\n".join(chunks)), generate_text(30, f"q {number} {turn}")
                messages = [*([context, *past] if chunks_first else [*past, context]), build_message("user", question)]
                weight = None if number % sample_interval else sample_interval
                self.send_request(system, messages, chunks=chunks, weight=weight)
                history += [("user", question), ("assistant", generate_text(350, f"a {number} {turn}"))]
        return self
