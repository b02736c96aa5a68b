import json
import subprocess
import sys
from unittest.mock import MagicMock

from tokenbook_console.server.app import create_app

_PROGRAM = """
import json, sys
from unittest.mock import MagicMock
from tokenbook_console.lazy_imports import enable_lazy_imports

enable_lazy_imports()
from tokenbook_console.cli.main import build_app
from tokenbook_console.local.private_console import start_private_console
from tokenbook_console.server.app import create_app
from tokenbook_console.server.routers import include_routers
from tokenbook_ledger.reporting.usage import query_usage

build_app("report"), start_private_console, query_usage
include_routers(create_app(MagicMock(), lazy_routers=True), ["api.usage", "api.owner"])
slow_libraries = {"confluent_kafka", "genai_prices", "jinja2", "numpy", "polars", "pyarrow"} & set(sys.modules)
print(json.dumps([sorted(slow_libraries), create_app(MagicMock(), for_owner=True).openapi()]))
"""


def test_lazy_imports_skip_slow_libraries_and_define_the_same_api():
    slow_libraries, document = json.loads(
        subprocess.check_output([sys.executable, "-W", "error::UserWarning", "-c", _PROGRAM])
    )
    assert slow_libraries == []
    assert document == create_app(MagicMock(), for_owner=True).openapi()
