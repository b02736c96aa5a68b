"""Sends one plain HTTP request through `tokenbook gateway`, as a service in another language would."""

import re
import sys
import threading
from pathlib import Path

import httpx2

from tokenbook_console.local.child import ChildProcess
from tokenbook_console.local.stack import LocalStack
from tokenbook_ledger.errors import UserError

LABELS = frozendict(tenant="acme", feature="via-gateway", step="generate")
_BASE_URL = re.compile(r"http://\S+/openai/v1")
_STOP_TIMEOUT_SECONDS = 15


def send_gateway_call(stack: LocalStack, provider_url: str, directory: Path, stop: threading.Event) -> None:
    """The tap of this process records the call too, so the ledger must count it once."""
    options = {"port": 0, "upstream": f"openai={provider_url}", "journal": directory / "journal"}
    options |= {"kafka": stack.addresses.kafka, "topic": stack.addresses.topic}
    command = [sys.executable, "-m", "tokenbook_console", "gateway"]
    command += [f"--{name}={value}" for name, value in options.items()]
    gateway = ChildProcess(command, directory, directory / "gateway.log")
    try:
        stack.wait(stop, lambda: not gateway.is_alive or bool(_BASE_URL.search(gateway.log_file.read_text("utf-8"))))
        if stop.is_set():
            return
        if not (base_url := _BASE_URL.search(gateway.log_file.read_text("utf-8"))):
            raise UserError(f"The gateway did not start:\n{gateway.read_log_tail()}")
        headers = {f"{prefix}-{name}": value for prefix in ("x-tokenbook", "x-demo") for name, value in LABELS.items()}
        body = {"model": "gpt-5.4-mini", "messages": [{"role": "user", "content": "Summarize my open tickets."}]}
        url = f"{base_url[0]}/chat/completions"
        httpx2.post(url, json=body, headers=headers, trust_env=False, timeout=60).raise_for_status()
    finally:
        gateway.stop(_STOP_TIMEOUT_SECONDS)
