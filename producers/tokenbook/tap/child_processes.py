"""Patches the `spawn` module of `multiprocessing` or loky, so that a new child inherits the settings of `init`."""

import functools
from typing import Any

from tokenbook import inheritance
from tokenbook.tap.guard import call_safely


def patch_module(spawn: Any) -> None:
    get_preparation_data, prepare = spawn.get_preparation_data, spawn.prepare

    @functools.wraps(get_preparation_data)
    def add_initializer(*args: Any, **kwargs: Any) -> Any:
        data = get_preparation_data(*args, **kwargs)
        if initializer := call_safely(inheritance.create_child_initializer):
            data["tokenbook"] = initializer
        return data

    @functools.wraps(prepare)
    def prepare_and_load_arguments(*args: Any, **kwargs: Any) -> None:
        prepare(*args, **kwargs)
        inheritance.load_pickled_arguments()

    spawn.get_preparation_data, spawn.prepare = add_initializer, prepare_and_load_arguments
