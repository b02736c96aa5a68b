"""Meters a service's LLM calls. Most services only need to call `init`."""

import os
from collections.abc import Callable, Collection, Mapping
lazy from decimal import Decimal

from tokenbook import attribution, delivery, inheritance, settings, tap
from tokenbook.integrations.aws_lambda import lambda_handler
from tokenbook.manual import record
from tokenbook.outcomes import outcome
from tokenbook.scopes import carry, tags
lazy from tokenbook import budgets, testing
lazy from tokenbook.budgets import BudgetExceeded, check_budget
lazy from tokenbook.estimates.calls import set_process_limit
lazy from tokenbook.estimates.limits import Limit, LimitExceeded, limit
lazy from tokenbook.estimates.preflight import Pricer, estimate_request
lazy from tokenbook.estimates.run_limits import RunLimit
lazy from tokenbook.estimates.running import running_cost
lazy from tokenbook.estimates.runs import RunLimitExceeded
lazy from tokenbook.integrations.asgi import ASGIMiddleware
lazy from tokenbook.integrations.celery import instrument_celery
lazy from tokenbook.integrations.threads import ThreadPoolExecutor
lazy from tokenbook.integrations.wsgi import WSGIMiddleware
lazy from tokenbook.prompts import sampling
lazy from tokenbook.prompts.retrieved_chunks import chunks
lazy from tokenbook.refusal import Refused
lazy from tokenbook.tap import websocket_refusals

__all__ = [
    "ASGIMiddleware",
    "BudgetExceeded",
    "LimitExceeded",
    "Refused",
    "RunLimitExceeded",
    "ThreadPoolExecutor",
    "WSGIMiddleware",
    "carry",
    "check_budget",
    "chunks",
    "estimate_request",
    "flush",
    "init",
    "instrument_celery",
    "lambda_handler",
    "limit",
    "limit_run",
    "outcome",
    "record",
    "running_cost",
    "tags",
    "testing",
    "wrap",
]


@inheritance.apply_parent_defaults
def init(
    service: str | None = None,
    *,
    environment: str | None = None,
    account: str | None = None,
    kafka: str | None = None,
    kafka_options: Mapping[str, object] | None = None,
    topic: str | None = None,
    url: str | None = None,
    token: str | None = None,
    journal: str | os.PathLike[str] | None = None,
    hosts: Mapping[str, str] | None = None,
    free_endpoints: Collection[str] | None = None,
    enforce_budgets: bool | None = None,
    max_unchecked_calls: int | None = None,
    limit: Limit | None = None,
    segment_sample: float | None = None,
    tokenizer: Callable[[str], int] | None = None,
) -> None:
    """Meter all supported clients, including existing ones. Does not wait for Kafka.

    Each argument defaults to its value in the parent process's `init`, if any, and then to its `TOKENBOOK_*` variable.
    Raises `ValueError` for an invalid setting.
    """
    delivery_settings = settings.resolve_settings(
        kafka=kafka, kafka_options=kafka_options, topic=topic, url=url, token=token, journal=journal
    )
    tap.configure_gateways(settings.resolve_hosts(hosts))
    tap.configure_free_endpoints(free_endpoints)
    sampling.configure_sampling(sample_rate=segment_sample, tokenizer=tokenizer)
    budgets.configure_budgets(enforce=enforce_budgets, max_unchecked_calls=max_unchecked_calls, url=url, token=token)
    set_process_limit(limit)
    attribution.set_default_labels(service, environment, account)
    delivery.start_delivery(delivery_settings, on_first_event=inheritance.is_child)
    tap.install_patches()


def wrap[Client](client: Client, *, provider: str | None = None, account: str | None = None) -> Client:
    """Meter one SDK or HTTP client and return it. `provider` names the provider behind a private gateway."""
    delivery.check_settings()
    budgets.check_settings()
    if not sampling.configured:
        sampling.configure_sampling()
    if not delivery.is_active() and (hosts := settings.resolve_hosts()):
        tap.configure_gateways(hosts)
    if not delivery.is_active():
        tap.configure_free_endpoints()
    tap.wrap_client(client, provider=provider, account=account)
    return client


def limit_run(
    *, max_usd: Decimal | float | str | None = None, max_calls: int | None = None, pricer: Pricer | None = None
) -> RunLimit:
    """Limit the block, or each call of the decorated function, together with the tasks and threads that it starts.

    Once the run has spent `max_usd` or made `max_calls` calls, every further call raises `RunLimitExceeded`. `pricer`
    defaults to the list prices. Raises `ImportError` if `max_usd` needs them and the `prices` extra is not installed.
    """
    run_limit = RunLimit(max_usd, max_calls, pricer)
    websocket_refusals.PATCHES.patch_imported_modules()  # for the connections that are already open
    return run_limit


def flush(timeout: float = 5.0) -> bool:
    """Wait until every finished call is acknowledged. Returns False after `timeout` seconds, or if any was dropped."""
    return delivery.flush_events(timeout)
