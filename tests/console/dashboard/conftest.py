import shutil
from contextlib import closing, contextmanager
from typing import NamedTuple
from uuid import uuid4

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect, sync_playwright

from tests.console.dashboard.sample_ledger import SampleLedger, populate_ledger
from tests.support.console import ADMIN_TOKEN
from tests.support.ledger import create_temporary_database
from tests.support.prerequisites import require_programs
from tokenbook_console.api.context import Services
from tokenbook_console.dashboard.session import build_sign_in_link
from tokenbook_console.publisher import Publisher
from tokenbook_console.server.app import create_app
from tokenbook_console.server.listener import create_listener, serve_in_background
from tokenbook_ledger.access.tokens import TokenStore
from tokenbook_ledger.storage.database import Database
from tokenbook_ledger.storage.migrate import apply_migrations

CHROMIUM_ARGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
BROWSER_TIMEOUT_MS = 30_000


@contextmanager
def serve_on_loopback(app):
    with create_listener("127.0.0.1", 0) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with serve_in_background(app, listener):
            yield url


class LedgerServer(NamedTuple):
    url: str
    app: FastAPI
    db: Database
    ledger: SampleLedger


@contextmanager
def serve_new_ledger(engine_directory, broker, populate):
    """The ledger has its own database, which the `db` fixture does not truncate. `populate(db)` fills it."""
    with (
        create_temporary_database(engine_directory) as db,
        closing(Publisher({"bootstrap.servers": broker.servers}, f"test.{uuid4().hex}")) as publisher,
    ):
        apply_migrations(db)
        ledger, app = populate(db), create_app(Services(db, publisher, TokenStore(db, ADMIN_TOKEN)))
        with serve_on_loopback(app) as url:
            yield LedgerServer(url, app, db, ledger)


@contextmanager
def open_page(browser, url):
    """Fails on a console error, a dialog, or a request to another origin. `page.errors` lists them."""
    with browser.new_context(base_url=url) as context:
        context.set_default_timeout(BROWSER_TIMEOUT_MS)
        page = context.new_page()
        page.errors = errors = []
        page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(f"{url}/") or errors.append(request.url))
        yield page
        assert errors == []


@contextmanager
def open_admin_page(browser, url, path):
    with open_page(browser, url) as page:
        page.goto(f"{path}#token={ADMIN_TOKEN}")
        wait_until_loaded(page)
        yield page


def wait_until_loaded(page):
    page.wait_for_function(
        "() => document.querySelector('#main') && !document.querySelector('body[aria-busy], [data-fragment]')"
    )


def open_path(page, path):
    """Navigate as a link does. Unlike `page.goto`, it does not load the scripts again."""
    page.evaluate("detail => document.dispatchEvent(new CustomEvent('open-page', {detail}))", path)
    wait_until_loaded(page)


@pytest.fixture(scope="module")
def shared_server(engine_directory, builtin_broker):
    """The sample ledger, for the tests of one module that do not change it."""
    with serve_new_ledger(engine_directory, builtin_broker, populate_ledger) as server:
        yield server


@pytest.fixture
def shared_page(browser, shared_server):
    """An admin's page on `shared_server`. It starts on the audit log, which is the cheapest page to load."""
    with open_admin_page(browser, shared_server.url, "/audit") as page:
        yield page


@pytest.fixture
def sample_ledger(services):
    return populate_ledger(services.db)


@pytest.fixture
def url(services):
    with serve_on_loopback(create_app(services)) as base_url:
        yield base_url


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, because Playwright keeps an event loop running on this thread."""
    require_programs("chromium")
    expect.set_options(timeout=BROWSER_TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_ARGS)


@pytest.fixture
def page(browser, url):
    with open_page(browser, url) as page:
        yield page


@pytest.fixture
def admin_page(page, url, sample_ledger):
    """The overview of the sample ledger, opened with the admin's sign-in link."""
    page.goto(build_sign_in_link(url, ADMIN_TOKEN))
    expect(page.locator("#billed")).to_be_visible()
    return page
