import inspect
import json
import random
import statistics
from pydoc_data.topics import topics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.segment_error import compute_estimation_errors, generate_random_prompt, load_reference_tokenizers
from tokenbook.prompts.counter import count_tokens
from tokenbook.prompts.profile import build_profile_fields
from tokenbook.prompts.splitter import split_prompt
from tokenbook_schemas.limits import MAX_COUNT, MAX_DETAIL_CHARS
from tokenbook_schemas.prompt_profile import PromptProfile
from tokenbook_schemas.segments import SEGMENTS

CHINESE = (
    "顾客在收到商品后的三十天内可以申请退货。商品必须保持完好。我们会在五个工作日内把货款退回原来的账户。"
    "如果包裹在运输途中损坏。请先拍照并联系客服。保修期为两年。因为使用不当造成的故障不在保修范围之内。"
    "会员每次购物都能获得积分。积分可以用来抵扣运费。偏远地区的配送时间可能会更长一些。请耐心等待。"
)
TEXTS = {
    "english": "\n".join(topics.values()),
    "code": inspect.getsource(statistics) + inspect.getsource(json.decoder),
    "chinese": "。".join(random.Random(0).choices(CHINESE.split("。"), k=1000)),
}


def get_segment_tokens(fields):
    return {name: fields[f"estimated_{name}_tokens"] for name in SEGMENTS}


@pytest.fixture(scope="module")
def tokenizers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_CACHE_DIR", "")
        return load_reference_tokenizers()


@pytest.mark.parametrize("kind", [*TEXTS, "mixed"])
def test_shares_are_within_five_points_of_real_tokenizers(tokenizers, kind):
    texts = list(TEXTS.values()) if kind == "mixed" else [TEXTS[kind]]
    for name in ("o200k_base", "cl100k_base"):
        rng = random.Random(0)
        prompts = (generate_random_prompt(texts, rng) for _ in range(20))
        assert max(compute_estimation_errors(*prompt, tokenizers[name])[0] for prompt in prompts) < 5


def test_only_empty_text_has_no_tokens():
    assert [count_tokens(text) > 0 for text in ("", " ", "a", "\ud800", "😀")] == [False, True, True, True, True]


KEYS = st.sampled_from(["role", "content", "parts", "text", "type", "name", "source", "image", "toolResult", "output"])
VALUES = st.recursive(
    st.sampled_from([None, 1, "user", "system", "text", "document", "image", "文字", "\n", "One. Two"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
REQUESTS = st.dictionaries(st.sampled_from(["messages", "system", "tools", "prompt", "max_tokens"]), VALUES)


@given(REQUESTS, st.integers(1, MAX_COUNT))
def test_any_request_sums_to_the_providers_total(request, total):
    prompt = split_prompt({"instructions": "Be kind."} | request, ["One."])
    fields = build_profile_fields(prompt, "claude", total, key=b"k")
    assert min(get_segment_tokens(fields).values()) >= 0
    assert sum(get_segment_tokens(fields).values()) == sum(
        PromptProfile.model_validate_json(fields["prompt_profile"]).sizes
    )
    assert sum(get_segment_tokens(fields).values()) == total


def test_a_huge_prompt_still_fits_its_field():
    tools = [{"name": f"t{number}"} for number in range(500)]
    prompt = split_prompt({"tools": tools, "messages": [{"role": "user", "content": f"m{n}"} for n in range(5000)]})
    text = build_profile_fields(prompt, "", 10**8, key=b"k", called={tool["name"] for tool in tools})["prompt_profile"]
    assert len(text) <= MAX_DETAIL_CHARS
    assert sum(PromptProfile.model_validate_json(text).sizes) == 10**8


def test_a_custom_tokenizer_is_used_and_framing_is_reported():
    prompt = split_prompt({"system": "x" * 300, "messages": [{"role": "user", "content": "y" * 100}]})
    tokens = get_segment_tokens(build_profile_fields(prompt, "", 411, key=b"k", tokenizer=len))
    assert (tokens["system"], tokens["question"], tokens["framing"]) == (300, 100, 11)


@pytest.mark.parametrize(
    ("tools", "largest_segment"),
    [
        ([], "framing"),
        ([{"type": "web_search"}], "chunk"),
        ([{"googleSearch": {}}], "chunk"),
        ([{"type": "mcp"}], "tools"),
    ],
)
def test_input_that_the_provider_added_does_not_inflate_the_question(tools, largest_segment):
    prompt = split_prompt({"input": "y" * 50, "tools": tools})
    tokens = get_segment_tokens(build_profile_fields(prompt, "", 9000, key=b"k", tokenizer=len))
    assert (tokens["question"], max(tokens, key=tokens.get)) == (50, largest_segment)


def test_stored_context_gets_the_residual_tokens():
    prompt = split_prompt({"previous_response_id": "resp_1", "input": "y" * 93})
    fields = build_profile_fields(prompt, "", 5100, key=b"k", tokenizer=len)
    assert (get_segment_tokens(fields)["history"], get_segment_tokens(fields)["question"]) == (5000, 93)
    assert json.loads(fields["prompt_profile"])["counted"] is None
