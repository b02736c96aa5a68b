import csv
import json
import os
import subprocess
import sys
from decimal import Decimal

import pytest

from tests.docs import read_code_blocks
from tokenbook_console.cli.main import main
from tokenbook_console.estimate import estimate

SIZES = "--system 900 --tools 600 --history 1800 --chunk-tokens 450 --question 60 --output 500"
RATES = "--input-rate 2 --cached-rate 0.20 --output-rate 10"
PROMPT = "You answer questions about refunds.\nQuote the policy, and be brief.\n"
CARD = """
[[rate]]
provider = "gpu-cluster"
model = "house-model"
input_mtok = 1
output_mtok = 4

[[discount]]
provider = "openai"
percent = 10
"""


@pytest.fixture
def run_estimate(monkeypatch, capsys, tmp_path):
    """Run the command without a ledger. Return its exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "card.toml").write_text(CARD)

    def run_command(line):
        monkeypatch.setattr(sys, "argv", ["tokenbook", "estimate", *line.split()])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code or 0, *capsys.readouterr()

    return run_command


@pytest.fixture
def run_json(run_estimate):
    return lambda line: json.loads(run_estimate(f"{line} --format json")[1])


@pytest.mark.parametrize(
    ("options", "tokens", "cached", "cost"),
    [("--k 4", 5160, 0, "15.32"), ("--k 12", 8760, 0, "22.52"), ("--k 12 --cached-prefix", 8760, 3300, "16.58")],
)
def test_explicit_rates(run_json, options, tokens, cached, cost):
    result = run_json(f"{SIZES} {RATES} {options}")
    assert (result["input_tokens"], result["cached_tokens"]) == (tokens, cached)
    assert result["estimated_cost_per_1000_usd"] == cost


def test_the_documented_examples_produce_the_documented_output(run_estimate):
    example = read_code_blocks("estimate.md", "A design", "console")[0]
    command, expected_output = example.replace("\\\n", "").split("\n", 1)
    assert run_estimate(command.removeprefix("$ tokenbook estimate"))[1] == expected_output
    *imports, last = read_code_blocks("estimate.md", "A design", "python")[0].splitlines()
    exec("\n".join(imports), names := {})
    assert eval(last, names) == Decimal("11.75")


def test_importing_the_estimate_and_rates_commands_does_not_import_polars():
    code = "import sys; from tokenbook_console.cli import estimate, rates; sys.exit('polars' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_python_function():
    result = estimate(system=3300, chunk_tokens=450, k=4, question=60, output=500, input_rate=2, output_rate=10.0)
    assert (result.input_tokens, result.estimated_cost_per_1000_usd) == (5160, Decimal("15.32"))


def test_values_of_k_are_compared_in_every_format(run_estimate, run_json):
    line = f"{SIZES} {RATES} --k 4,8 --k 12"
    assert [design.get("estimated_change_per_1000_usd") for design in run_json(line)["designs"]] == [None, "3.6", "7.2"]
    rows = csv.DictReader(run_estimate(f"{line} --format csv")[1].splitlines())
    assert [row["estimated_cost_per_1000_usd"] for row in rows] == ["15.32", "18.92", "22.52"]
    exit_code, table, stderr = run_estimate(f"{line} --max-per-1000 18.92")
    assert "1,000 calls $15.32 $18.92 $22.52 Change +23.50% +47.00%" in " ".join(table.split())
    assert (exit_code, stderr.count("\n")) == (1, 1)
    assert stderr.startswith("With k = 12")


@pytest.mark.parametrize(
    ("options", "provider", "cost"),
    [
        ("--model GPT-4o", "openai", "17.9"),
        ("--model openai/gpt-4o --tier batch", "openai", "8.95"),
        ("--model gpt-4o --cached-prefix", "openai", "13.9"),  # 3,200 of 3,300 tokens, in steps of 128
        ("--model claude-haiku-4-5 --cached-prefix", "anthropic", "7.66"),  # under its minimum of 4,096
        ("--model gpt-4o --card card.toml", "openai", "16.11"),
        ("--model models/house-model --card card.toml", "gpu-cluster", "7.16"),
        ("--model house-model --card card.toml", "gpu-cluster", "7.16"),
        (f"--model unheard-of {RATES}", None, "15.32"),
    ],
)
def test_a_model_selects_the_provider_and_rates(run_json, options, provider, cost):
    result = run_json(f"{SIZES} --k 4 {options}")
    assert (result["provider"], result["estimated_cost_per_1000_usd"]) == (provider, cost)


def test_a_stored_card_supplies_the_rates(cli, api):
    api.post("/v1/rates/apply", json={"text": CARD, "reason": "A deal."}).raise_for_status()
    card = api.get("/v1/rates").json()["current"]
    for model, cost in (("gpt-4o", "16.11"), ("house-model", "7.16")):
        result = cli(*f"estimate {SIZES} --k 4 --model {model} --card current --format json".split()).parse_json()
        assert (result["rate_card"], result["estimated_cost_per_1000_usd"]) == (card, cost)
    unpriced = cli(*f"estimate {SIZES} --k 4 --model nothing --provider openai --card current".split())
    assert "nothing has no price" in unpriced.stderr


def test_a_design_that_does_not_fit_fails(run_estimate):
    assert run_estimate("--model gpt-4o --history 127000 --output 1000")[0] == 0
    exit_code, _, stderr = run_estimate("--model gpt-4o --history 127001 --output 1000")
    assert (exit_code, stderr) == (1, "An estimated 128,001 tokens do not fit the context window of 128,000.\n")


def test_two_versions_of_a_prompt(run_estimate, run_json, tmp_path):
    (tmp_path / "old").write_text(PROMPT * 50)
    (tmp_path / "new").write_text(PROMPT * 55)
    options = f"--prompt new --baseline old {RATES}"
    assert 9.8 < float(run_json(options)["estimated_change_percent"]) < 10.2
    assert [run_estimate(f"{options} {limit}")[0] for limit in ("", "--max-increase 9%", "--max-increase 11")] == [
        1,
        1,
        0,
    ]
    assert run_estimate(f"--prompt old --baseline new {RATES}")[0] == 0

    reader, writer = os.pipe()
    os.write(writer, b"\xef\xbb\xbf" + (PROMPT * 50 + "\n\n").replace("\n", "\r\n").encode())
    os.close(writer)
    unchanged = run_json(f"--prompt old --baseline /dev/fd/{reader} --chunk-tokens 9 --k 1,2 {RATES}")
    os.close(reader)
    assert [design["estimated_change_per_1000_usd"] for design in unchanged["designs"]] == ["0", "0"]


def test_a_request_file_is_split_and_names_its_model(run_json, tmp_path):
    messages = [{"role": role, "content": PROMPT} for role in ("system", "user", "assistant", "user")]
    for name, model in (("old.json", "gpt-4o-mini"), ("new.json", "gpt-4o")):
        (tmp_path / name).write_text(json.dumps({"model": model, "messages": messages}))
    result = run_json("--prompt new.json --baseline old.json")
    message_tokens = result["segments"]["system"]
    assert 10 < message_tokens < 20
    expected_counts = [2 * message_tokens, message_tokens, 19]
    assert [result["segments"][name] for name in ("history", "question", "framing")] == expected_counts
    assert (result["estimated_change_percent"], result["passed"]) == ("1566.67", False)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--system 9", "Pass a model"),
        ("--model gpt-4o", "input tokens"),
        ("--system -1 --model gpt-4o", "system must be an integer"),
        ("--system 9 --model gtp-4o", "gpt-4o"),
        ("--system 9 --model gpt-4o --provider nobody", "no price at nobody"),
        ("--system 9 --output 9 --model text-embedding-3-small", "for some of these tokens"),
        ("--system 9 --output 9 --input-rate 2", "output rate"),
        ("--system 9 --cached-prefix --input-rate 2", "cached rate"),
        ("--system 9 --input-rate 0,20", "not '0,20'"),
        ("--system 9 --input-rate nan", "not 'nan'"),
        ("--chunk-tokens 9 --model gpt-4o", "needs --k"),
        ("--k 4 --system 9 --model gpt-4o", "size of a chunk"),
        ("--k 4-8 --chunk-tokens 9", "integers"),
        ("--system 9 --model gpt-4o --max-increase 5", "compare with"),
        ("--prompt absent --model gpt-4o", "No such file"),
        ("--prompt empty --model gpt-4o", "is empty"),
        ("--prompt wide --model gpt-4o", "not UTF-8"),
        ("--prompt cut.json --model gpt-4o", "not valid JSON"),
        ("--prompt other.json --model gpt-4o", "contains no prompt"),
    ],
)
def test_invalid_input_exits_with_code_2_and_names_the_cause(run_estimate, tmp_path, line, cause):
    for name, content in {"empty": b"\n", "wide": "Hi".encode("utf-16"), "cut.json": b"{", "other.json": b"{}"}.items():
        (tmp_path / name).write_bytes(content)
    exit_code, stdout, stderr = run_estimate(line)
    assert (exit_code, stdout) == (2, "")
    assert cause in stderr
