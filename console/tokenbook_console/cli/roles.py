"""Commands that run or set up the pipeline: `up`, `worker`, `serve` and `migrate`."""

import logging
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from tokenbook_console.garbage_collection import resume_collections
from tokenbook_console.local.data_directory import DataDirectory, get_default_data_directory
from tokenbook_console.terminal.output import print_line, print_table
from tokenbook_ledger.errors import Unavailable, UserError
from tokenbook_schemas.limits import DEFAULT_TOPIC
lazy from tokenbook_console.api.context import Services
lazy from tokenbook_console.dashboard.session import build_sign_in_link
lazy from tokenbook_console.local.ledger import open_ledger, prepare_ledger
lazy from tokenbook_console.local.settings import load_console_settings, load_kafka_settings, load_query_capacity
lazy from tokenbook_console.local.stack import LocalStack, start_stack
lazy from tokenbook_console.publisher import Publisher
lazy from tokenbook_console.server.app import create_app
lazy from tokenbook_console.server.listener import create_listener, serve_in_background
lazy from tokenbook_ledger.access.tokens import TokenStore
lazy from tokenbook_ledger.health.refusals import save_refusals_in_background
lazy from tokenbook_ledger.rates.repricing import resume_revisions_in_background
lazy from tokenbook_ledger.storage.database import DATABASE_ERRORS
lazy from tokenbook_ledger.storage.migrate import load_migration_status, plan_migrations, require_migrated
lazy from tokenbook_ledger.storage.retention import set_retention
lazy from tokenbook_stream.health import Health, serve_health
lazy from tokenbook_stream.tasks.defaults import build_default_tasks
lazy from tokenbook_stream.worker import Worker

app = typer.Typer()


def _validate_topic(name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,249}", name, re.ASCII):
        raise typer.BadParameter("a topic may contain only letters, digits, '.', '_' and '-'.")
    return name


CONSOLE_PORT = 8710
KafkaOption = Annotated[str | None, typer.Option(envvar="TOKENBOOK_KAFKA", help="Comma-separated bootstrap servers.")]
ClickHouseOption = Annotated[
    str | None, typer.Option(envvar="TOKENBOOK_CLICKHOUSE", help="http(s)://user:password@host:port/database")
]
TopicOption = Annotated[str, typer.Option(envvar="TOKENBOOK_TOPIC", callback=_validate_topic)]
RulesOption = Annotated[
    Path | None, typer.Option(envvar="TOKENBOOK_RULES", help="The file of alert rules and budgets; reloaded on change.")
]
GroupOption = Annotated[
    str | None, typer.Option(envvar="TOKENBOOK_GROUP", help="The consumer group. A new group reads the whole topic.")
]
HostOption = Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 in a container.")]
PortOption = Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")]


def init_service_process() -> threading.Event:
    """Configure logging, and return an event that is set on SIGINT, SIGTERM or SIGHUP."""
    logging.Formatter.converter = time.gmtime
    logging.basicConfig(level=logging.WARNING, format="%(asctime)sZ %(levelname)s %(name)s: %(message)s")
    logging.getLogger("tokenbook").setLevel(logging.INFO)
    # These log, many times a second, errors that the worker logs once.
    for logger_name in ("clickhouse_connect", "faust", "mode", "urllib3.connectionpool"):
        logging.getLogger(logger_name).setLevel(logging.CRITICAL)
    stop = threading.Event()

    def request_stop(*_: object) -> None:
        # Setting the event here could deadlock: the handler may interrupt `stop.wait` while it holds the event's lock.
        threading.Thread(target=stop.set).start()

    _set_signal_handler(request_stop)
    return stop


def _set_signal_handler(handler: Callable[..., object] | int | None) -> None:
    hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    for signal_number in (signal.SIGINT, signal.SIGTERM, *hangup):
        signal.signal(signal_number, handler)


def _abort_startup(*_: object) -> None:
    """Exit a start-up, which may wait minutes for Maven or Kafka. Only its cleanup is unsafe to interrupt."""
    _set_signal_handler(lambda *_: None)
    raise SystemExit(0)


@app.command("up")
def run_local_stack(
    data: Annotated[Path | None, typer.Option(envvar="TOKENBOOK_DATA", help="The data directory.")] = None,
    port: PortOption = CONSOLE_PORT,
    kafka: KafkaOption = None,
    clickhouse: ClickHouseOption = None,
    topic: TopicOption = DEFAULT_TOPIC,
    rules: RulesOption = None,
) -> None:
    """Run the worker and the console on one machine, with Apache Kafka and ClickHouse unless you specify your own."""
    stop = init_service_process()
    data_directory = DataDirectory(data) if data else get_default_data_directory()
    # Resolves the lazy import before `_abort_startup` can interrupt it. Nothing starts until the `with` statement.
    stack_context = start_stack(data_directory, port, kafka, clickhouse, topic, rules)
    print_line(f"Starting, with data in {data_directory.path}")
    if stop.is_set():
        return
    shutdown_handler = signal.getsignal(signal.SIGTERM)
    _set_signal_handler(_abort_startup)
    with stack_context as stack:
        _set_signal_handler(shutdown_handler)
        print_line(f"Tokenbook is up at {stack.addresses.url}. The admin token is in {data_directory.token_file}")
        print_next_steps(stack)
        stack.wait(stop)
        print_line("Stopping.")


def print_next_steps(stack: LocalStack) -> None:
    kafka, topic = stack.addresses.kafka, stack.addresses.topic
    # Under a service manager this output is a log, and the link contains the admin token.
    link = build_sign_in_link(stack.addresses.url, stack.token) if sys.stdout.isatty() else stack.addresses.url
    print_line(f"Dashboard: {link}")
    print_line("To meter a service, call tokenbook.init() in it, or leave it unchanged:")
    topic_variable = f" TOKENBOOK_TOPIC={topic}" if topic != DEFAULT_TOPIC else ""
    print_line(f"  TOKENBOOK_KAFKA={kafka}{topic_variable} tokenbook run -- python app.py")
    print_line("Then: tokenbook report --by tenant,feature,step. Ctrl-C stops everything.")


@app.command("worker")
def run_worker(
    kafka: KafkaOption = None,
    clickhouse: ClickHouseOption = None,
    topic: TopicOption = DEFAULT_TOPIC,
    group: GroupOption = None,
    rules: RulesOption = None,
    host: HostOption = "127.0.0.1",
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Serve /healthz and /livez on this port.")] = None,
) -> None:
    """Price and store events from Kafka. Run at most one worker for each partition of the topic."""
    stop = init_service_process()
    health = Health()
    with nullcontext() if port is None else serve_health(health, host, port):
        while not stop.is_set():
            try:
                db = open_ledger(None, clickhouse)
                require_migrated(db)
                connection, tasks = load_kafka_settings(kafka), build_default_tasks(db, rules)
                worker = Worker(db, connection, topic, group, tasks=tasks, stop=stop, health=health)
            except (Unavailable, *DATABASE_ERRORS) as error:
                health.record_heartbeat()
                cause = error.__cause__ if isinstance(error, Unavailable) else None
                health.report_error("opening the ledger", cause or error)
                stop.wait(2)
            else:
                health.report_success("opening the ledger", "ClickHouse")
                resume_collections()
                worker.run()


@app.command("serve")
def serve_console(
    kafka: KafkaOption = None,
    clickhouse: ClickHouseOption = None,
    topic: TopicOption = DEFAULT_TOPIC,
    host: HostOption = "127.0.0.1",
    port: PortOption = CONSOLE_PORT,
) -> None:
    """Serve the API and the dashboard. TOKENBOOK_TOKEN is its admin token."""
    stop = init_service_process()
    with closing(open_ledger(None, clickhouse)) as db, create_listener(host, port) as listener:
        require_migrated(db)
        admin_token = load_console_settings().token.strip()
        tokens = TokenStore(db, admin_token)
        if not admin_token and not tokens.list_tokens():
            raise UserError("The API needs a token. Set TOKENBOOK_TOKEN, or create one with `tokenbook tokens create`.")
        publisher, capacity = Publisher(load_kafka_settings(kafka), topic), load_query_capacity(db)
        services = Services(db, publisher, tokens, query_capacity=capacity)
        with (
            resume_revisions_in_background(db),
            save_refusals_in_background(db, services.refusals),
            serve_in_background(create_app(services), listener),
        ):
            print_line(f"Serving at http://{host}:{listener.getsockname()[1]}")
            resume_collections()
            stop.wait()


@app.command("migrate")
def migrate_database(
    clickhouse: ClickHouseOption = None,
    cluster: Annotated[str | None, typer.Option(help="Create replicated tables on each node of this cluster.")] = None,
    retention_days: Annotated[
        int | None, typer.Option(min=0, max=10_000, help="Delete raw events after this many days; 0 keeps them.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the pending SQL, and change nothing.")] = False,
) -> None:
    """Create or upgrade the tables, and pin the first rate card."""
    try:
        with closing(open_ledger(None, clickhouse)) as db:
            if dry_run:
                for migration in plan_migrations(db, cluster):
                    print(f"-- {migration.name}", *(f"{sql};\n" for sql in migration.statements), sep="\n")
                return
            prepare_ledger(db, cluster)
            if retention_days is not None:
                set_retention(db, retention_days)
            print_table(["migration", "status"], load_migration_status(db).items())
    except DATABASE_ERRORS as error:
        raise UserError(f"ClickHouse refused: {error}\nFix the cause, and run this again to resume.") from error
