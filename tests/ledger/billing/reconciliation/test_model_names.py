import pytest

from tokenbook_ledger.billing.reconciliation.model_names import build_model_key


@pytest.mark.parametrize(
    ("name", "other_name", "is_same"),
    [
        ("Claude Haiku 3.5", "claude-3-5-haiku-20241022", True),
        ("Claude Sonnet 4", "claude-sonnet-4-0", True),
        ("Claude Sonnet 4.5", "us.anthropic.claude-sonnet-4-5-20250929-v1:0", True),
        ("openai/gpt-5.6-luna-20260709", "openai/gpt-5.6-luna", True),
        ("anthropic/claude-4.5-sonnet-20250929", "anthropic/claude-sonnet-4.5", True),
        ("gpt-4o", "gpt-4o-2024-08-06", True),
        ("titan-embedding-v2", "amazon.titan-embed-text-v2:0", True),
        ("openai.gpt-oss-120b", "openai.gpt-oss-120b-1:0", True),
        ("gpt-4o", "gpt-4o-mini", False),
        ("Claude Sonnet 4", "claude-sonnet-4-5", False),
    ],
)
def test_model_names(name, other_name, is_same):
    assert (build_model_key(name) == build_model_key(other_name)) == is_same
