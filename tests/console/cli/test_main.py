from typer.main import get_command

from tokenbook_console.cli.main import build_app


def test_each_command_is_loaded_without_the_other_modules():
    all_commands = set(get_command(build_app()).commands)
    assert len(all_commands) > 20
    for name in all_commands - {"run", "ship", "gateway"}:
        assert {name} <= set(get_command(build_app(name)).commands) < all_commands
