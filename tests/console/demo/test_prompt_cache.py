from functools import partial

import pytest

from tokenbook_console.demo.billing import TokenCounts
from tokenbook_console.demo.prompt_cache import Block, PromptCache


def generate_text(tokens):
    return "word" * tokens


@pytest.mark.parametrize(("prefix_tokens", "cached_tokens"), [(1023, 0), (1024, 1024), (1151, 1024), (1152, 1152)])
def test_openai_caches_a_shared_prefix_from_1024_tokens_in_steps_of_128(prefix_tokens, cached_tokens):
    process_prompt = PromptCache().process_openai_prompt
    prefix, total_tokens = Block(generate_text(prefix_tokens)), prefix_tokens + 500
    assert process_prompt("m", [prefix, Block("aaaa" * 500)]) == TokenCounts(total_tokens)
    expected = TokenCounts(total_tokens - cached_tokens, cached_tokens)
    assert process_prompt("m", [prefix, Block("bbbb" * 500)]) == expected
    assert process_prompt("m", [Block("cccc"), prefix]).cache_read == 0
    assert process_prompt("other", [prefix]).cache_read == 0


def test_anthropic_caches_only_at_a_breakpoint_past_the_models_minimum():
    process_prompt, text = PromptCache().process_anthropic_prompt, generate_text(2000)
    for _ in range(2):
        assert process_prompt("claude-sonnet-5", [Block(text)]) == TokenCounts(2000)
        assert process_prompt("claude-haiku-4-5", [Block(text, "5m")]) == TokenCounts(2000)


def test_anthropic_extends_a_prefix_and_expires_it_after_its_ttl():
    now = 0
    process_prompt = partial(PromptCache(lambda: now).process_anthropic_prompt, "claude-sonnet-5")
    first = [Block(generate_text(2000), "1h"), Block(generate_text(100), "5m")]
    longer = [first[0], Block(generate_text(100)), Block(generate_text(40), "5m"), Block(generate_text(7))]
    assert process_prompt(first) == TokenCounts(cache_write_5m=100, cache_write_1h=2000)
    now = 299
    assert process_prompt(longer) == TokenCounts(7, cache_read=2100, cache_write_5m=40)
    now = 598
    assert process_prompt(first) == TokenCounts(cache_read=2100)
    now = 899
    assert process_prompt(first) == TokenCounts(cache_read=2000, cache_write_5m=100)
