import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings
from xdist.scheduler import LoadFileScheduling

# No test may connect to an address other than loopback, or read the machine's Tokenbook settings.
for name in [name for name in os.environ if name.startswith("TOKENBOOK_") and not name.startswith("TOKENBOOK_TEST_")]:
    del os.environ[name]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LITELLM_OFFLINE_MODE="true",
    LANGSMITH_TRACING="false",
    DO_NOT_TRACK="1",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
)
# Container images often disable bytecode caching. Every subprocess would then compile the SDKs and the server again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# With the default of 2,000, collections take about a tenth of the Python time of a test.
gc.set_threshold(50_000)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

pytest_plugins = [
    "tests.support.kafka",
    "tests.support.ledger",
    "tests.support.console",
    "tests.support.processes",
    "tests.support.alert_receiver",
]


SLOW_FILES = (
    "tests/stream/test_offsets.py",
    "tests/upgrade/test_upgrade.py",
)


def pytest_collection_modifyitems(items):
    """Start the slowest files first, so that no xdist worker is still running one when the others have finished."""
    items.sort(key=lambda item: item.location[0] not in SLOW_FILES)


def pytest_collection_finish():
    """The imported SDKs have over a million objects, which each full garbage collection would traverse."""
    gc.freeze()


class _GroupScheduling(LoadFileScheduling):
    """Keeps tests on one worker if they share a slow scenario or slow imports."""

    def _split_scope(self, nodeid):
        groups = ("tests/contract/", "tests/producers/integrations/")
        return next((group for group in groups if nodeid.startswith(group)), None) or super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return _GroupScheduling(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_directories(tmp_path_factory):
    """Isolate tests from the user's ledger and journals. The cache directory, which contains Kafka, stays shared."""
    for name in ("XDG_DATA_HOME", "XDG_STATE_HOME"):
        os.environ[name] = str(tmp_path_factory.mktemp("home"))
