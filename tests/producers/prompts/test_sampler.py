import json
import random

import pytest

from tokenbook.prompts.sampler import CALL_OVERHEAD_BYTES, LOAD_DECAY_SECONDS, LOAD_THRESHOLD_BYTES, Sampler

NOW = 1_800_000_000


@pytest.fixture(autouse=True)
def _seed_random(monkeypatch):
    monkeypatch.setattr("tokenbook.prompts.sampler._random", random.Random(0).random)


def test_every_call_is_sampled_at_low_load():
    sampler = Sampler()
    assert {sampler.sample_request(b"x" * 20_000, None, NOW + second) for second in range(0, 1800, 3)} == {1}


@pytest.mark.parametrize(
    "get_user_id", [lambda index: None, lambda index: f"user-{index // 3}", lambda index: "shared-user"]
)
def test_sampled_load_is_bounded_at_high_load_and_weights_sum_to_the_call_count(get_user_id):
    sampler, call_count, seconds = Sampler(), 60_000, 3600
    weights = [
        sampler.sample_request(b"", get_user_id(index), NOW + index * seconds / call_count)
        for index in range(call_count)
    ]
    sampled = [weight for weight in weights if weight]
    assert len(sampled) * CALL_OVERHEAD_BYTES < 0.4 * LOAD_THRESHOLD_BYTES * seconds / LOAD_DECAY_SECONDS
    assert sum(sampled) == pytest.approx(call_count, rel=0.12)


@pytest.mark.parametrize("keys", [("role", "content"), ("content", "role")])
def test_processes_agree_on_whole_conversations_without_any_tag(keys):
    def sample_turn(conversation, turn_index):
        text = f"{'Happy to help. ' * 10} Reply {conversation}. {'Anything else? ' * 10}"
        assistant_message = {
            "role": "assistant",
            "content": [{"type": "text", "text": text}] if turn_index == 1 else text,
        }
        user_message = {"role": "user", "content": f"Chunks {turn_index} " * 99}
        messages = [{key: message[key] for key in keys} for message in (user_message, assistant_message, user_message)]
        return Sampler(0.25).sample_request(json.dumps({"messages": messages}).encode(), None, NOW + turn_index)

    weight_sets = [{sample_turn(conversation, turn_index) for turn_index in range(5)} for conversation in range(400)]
    assert all(len(weights) == 1 for weights in weight_sets)
    assert weight_sets.count({4}) == pytest.approx(100, abs=30)


def test_a_sample_rate_of_zero_samples_nothing():
    assert Sampler(0).sample_request(b"{}", "user", NOW) is None
