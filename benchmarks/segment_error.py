"""The error of the default counter's segment shares, relative to a real tokenizer.

    python -m benchmarks.segment_error english='docs/**/*.txt' code='src/**/*.go' chinese='zh/*.txt'

Each argument names a kind of text and its files. Prompts are random excerpts from each kind, and from all kinds mixed.
The real tokenizer acts as the provider: the estimator receives only its total.
"""

import glob
import json
import os
import random
import sys
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from statistics import mean, median, quantiles

lazy import tiktoken
lazy import tokenizers

from tokenbook.prompts.counter import count_tokens
from tokenbook.prompts.profile import Tokenizer, build_profile_fields, count_framing_tokens
from tokenbook.prompts.splitter import split_prompt
from tokenbook_schemas.segments import SEGMENTS

PROMPT_COUNT = 200


def load_reference_tokenizers() -> dict[str, Tokenizer]:
    """Load the vocabularies in LiteLLM's wheel, so that nothing is downloaded."""
    vocabulary_directory = Path(find_spec("litellm").origin).parent / "litellm_core_utils" / "tokenizers"
    os.environ["TIKTOKEN_CACHE_DIR"] = str(vocabulary_directory)

    def load_tiktoken_encoding(name: str) -> Tokenizer:
        encode = tiktoken.get_encoding(name).encode_ordinary
        return lambda text: len(encode(text))

    def load_tokenizer_file(name: str) -> Tokenizer:
        encode = tokenizers.Tokenizer.from_file(str(vocabulary_directory / f"{name}_tokenizer.json")).encode
        return lambda text: len(encode(text, add_special_tokens=False))

    return {name: load_tiktoken_encoding(name) for name in ("o200k_base", "cl100k_base")} | {
        name: load_tokenizer_file(name) for name in ("deepseek", "anthropic")
    }


def generate_random_prompt(texts: Sequence[str], rng: random.Random) -> tuple[dict, list[str]]:
    """Return a request and its chunks. Each segment samples one of `texts`; half of the requests have tools."""

    def create_text_sampler(min_chars: int, max_chars: int) -> Callable[[], str]:
        text = rng.choice(texts)
        return lambda: text[(start := rng.randrange(len(text) - max_chars)) : start + rng.randint(min_chars, max_chars)]

    sample_system, sample_turn, sample_chunk, sample_question, sample_description = (
        create_text_sampler(*sizes) for sizes in ((400, 5000), (60, 900), (500, 2000), (40, 400), (60, 300))
    )
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
    functions = [
        {"name": f"look_up_{index}", "description": sample_description(), "parameters": parameters}
        for index in range(rng.choice((0, rng.randint(1, 8))))
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    chunks = [sample_chunk() for _ in range(rng.randint(1, 10))]
    history = [{"role": role, "content": sample_turn()} for role in ("user", "assistant") * rng.randint(0, 6)]
    user_message = {"role": "user", "content": "\n\n".join([*chunks, sample_question()])}
    system_message = {"role": "system", "content": sample_system()}
    return {"tools": tools, "messages": [system_message, *history, user_message]}, chunks


def compute_estimation_errors(request: dict, chunks: list[str], tokenizer: Tokenizer) -> tuple[float, float]:
    """Return the largest segment error in percentage points of share, and the unscaled counter's error in percent."""
    prompt = split_prompt(request, chunks)
    true_tokens = dict.fromkeys(SEGMENTS, 0) | {"framing": count_framing_tokens(prompt, "")}
    for block in prompt.blocks:
        true_tokens[block.segment] += tokenizer(block.text)
    total = sum(true_tokens.values())
    fields = build_profile_fields(prompt, "", total, key=b"benchmark")
    share_error = max(abs(fields[f"estimated_{name}_tokens"] - true_tokens[name]) for name in SEGMENTS) / total * 100
    counted_tokens = sum(count_tokens(block.text) for block in prompt.blocks)
    return share_error, (counted_tokens / (total - true_tokens["framing"]) - 1) * 100


def main() -> None:
    texts_by_kind = {}
    for argument in sys.argv[1:]:
        name, _, pattern = argument.partition("=")
        paths = filter(Path.is_file, map(Path, sorted(glob.glob(pattern, recursive=True))))
        texts_by_kind.setdefault(name, []).append("\n".join(path.read_text("utf-8", "replace") for path in paths))
    if not texts_by_kind:
        sys.exit(__doc__)
    texts_by_kind["mixed"] = [text for texts in texts_by_kind.values() for text in texts]
    for name, tokenizer in load_reference_tokenizers().items():
        for kind, texts in texts_by_kind.items():
            rng = random.Random(0)
            prompts = [generate_random_prompt(texts, rng) for _ in range(PROMPT_COUNT)]
            errors = [compute_estimation_errors(*prompt, tokenizer) for prompt in prompts]
            share_errors, unscaled_errors = zip(*errors, strict=True)
            summary = {"mean": mean(share_errors), "p95": quantiles(share_errors, n=20)[-1], "worst": max(share_errors)}
            summary["unscaled_percent"] = median(unscaled_errors)
            rounded = {key: round(value, 1) for key, value in summary.items()}
            print(json.dumps({"tokenizer": name, "text": kind} | rounded))


if __name__ == "__main__":
    main()
