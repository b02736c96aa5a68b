"""`tokenbook run` puts this directory on PYTHONPATH, so Python runs this file as each process starts."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_shadowed_sitecustomize() -> None:
    startup_directory = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != startup_directory]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start_metering() -> None:
    try:
        import tokenbook

        tokenbook.init()
    except Exception as error:  # another interpreter may lack Tokenbook, and must still run
        print(f"tokenbook: {sys.executable} is not metered: {error}", file=sys.stderr)


try:
    _run_shadowed_sitecustomize()
finally:
    _start_metering()
