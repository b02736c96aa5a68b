import pytest

from tokenbook_ledger.rag import settings
from tokenbook_schemas.rag_settings import RagSettings


@pytest.mark.parametrize(
    ("provider", "model", "minimum", "minutes"),
    [
        ("anthropic", "claude-opus-5", 512, 5),
        ("anthropic", "claude-sonnet-4-5-20250929", 1024, 5),
        ("aws", "us.anthropic.claude-haiku-4-5-20251001-v1:0", 4096, 5),
        ("openrouter", "anthropic/claude-opus-4.7", 2048, 5),
        ("openai", "gpt-5.2", 1024, 30),
    ],
)
def test_built_in_cache_rules(provider, model, minimum, minutes):
    policy = settings.resolve_cache_policy(RagSettings(), provider, model)
    assert (policy.minimum_tokens, policy.lifetime_minutes) == (minimum, minutes)
