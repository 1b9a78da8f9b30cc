"""The flags that follow from the fields of an options struct."""

from pathlib import Path
from typing import Annotated, Literal

import pytest
from msgspec import Struct
from typer.testing import CliRunner

from msprobe_lite import MsprobeError
from msprobe_lite.cli.app import new_app
from msprobe_lite.cli.flags import load_attach_options, load_server_options, option_flags
from msprobe_lite.config.command_options import options_from_flags
from msprobe_lite.config.options import AttachOptions, ServerOptions
from msprobe_lite.config.parsers import Bytes, Port
from msprobe_lite.config.schema import Option

pytestmark = pytest.mark.oldest_dependencies


class Example(Struct):
    web_port: Annotated[Port, Option("The page's port.", "N")] = 8080
    cache: Annotated[Bytes, Option("The cache's size.", "SIZE", flag="--cache-size")] = 3 * 10**9
    theme: Annotated[Literal["light", "dark"], Option("The colours.")] = "light"
    plain: Annotated[bool, Option("Use no colours.")] = False
    not_an_option: int = 0


def invoke(struct, *words):
    """Run a command that has all the struct's flags. Return the flags that it received, and its output."""
    app, received = new_app(), {}

    @app.command()
    @option_flags("flags", struct)
    def command(*, flags):
        received.update(flags)

    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return received, " ".join(result.output.split())


def test_one_field_gives_a_flag_with_its_help_and_its_default():
    _, text = invoke(Example, "--help")
    assert "--web-port N The page's port. [default: 8080]" in text
    assert "--cache-size SIZE The cache's size. [default: 3GB]" in text
    assert "--theme light|dark The colours. [default: light] --plain Use no colours. -v," in text


def test_flags_are_converted_and_the_others_keep_their_defaults():
    flags, _ = invoke(Example, "--web-port", "\uff18\uff10", "--cache-size", "1.5 MB", "--plain")
    assert options_from_flags(Example, flags) == Example(web_port=80, cache=1_500_000, plain=True)


@pytest.mark.parametrize(
    ("flag", "value", "expected"),
    [
        ("--web-port", "65536", "a number from 0 to 65535"),
        ("--web-port", "eighty", "a number from 0 to 65535"),
        ("--cache-size", "1e999", "a number of bytes"),
        ("--theme", "null", "'light' or 'dark'"),
    ],
)
def test_a_wrong_value_names_its_flag_and_what_is_expected(flag, value, expected):
    with pytest.raises(MsprobeError, match=f"{flag} is '{value}'; it must be {expected}"):
        options_from_flags(Example, invoke(Example, flag, value)[0])


def test_a_flag_that_is_not_given_leaves_the_config_files_value(tmp_path):
    (tmp_path / "c.toml").write_text('[server]\nport = 1\ninsecure = true\ntwo_way = true\ncert_names = ["a"]')
    options = load_server_options(invoke(ServerOptions, "--config", str(tmp_path / "c.toml"), "--port", "0")[0])
    assert (options.port, options.insecure, options.policy.two_way, options.cert_names) == (0, True, True, ("a",))


def test_a_repeated_flag_is_split_at_commas_unless_it_names_a_file(tmp_path, monkeypatch):
    flags, _ = invoke(AttachOptions, "--include", "mm,gelu", "--include", "layers.0")
    assert load_attach_options(flags).include == ("mm", "gelu", "layers.0")
    monkeypatch.chdir(tmp_path)
    Path("a,b.py").touch()
    flags, _ = invoke(ServerOptions, "--bench-module", "a,b.py", "--bench-module", "c,d")
    assert load_server_options(flags).bench_modules == (str(tmp_path / "a,b.py"), "c", "d")
