"""Options from arguments, the environment and the config file."""

import pytest
import torch
from helpers.files import ROOT

from msprobe_lite import MsprobeError
from msprobe_lite.compare.policy import tolerance_for
from msprobe_lite.config import file, parsers
from msprobe_lite.config.resolve import resolve_attach_options, resolve_server_options
from msprobe_lite.records.policy import KnownIssue, Tolerance

pytestmark = pytest.mark.oldest_dependencies


CONFIGS = ROOT / "configs"


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "config.toml").write_bytes(text.encode(encoding))
        return tmp_path / "config.toml"

    return write


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.name)
def test_every_example_loads_and_sets_something(path):
    assert file.load_config(path).notes == ()


def test_the_examples_mean_what_they_say():
    training = resolve_attach_options({"config": CONFIGS / "training-host.toml"})
    assert (training.server, training.tls) == ("gpu-host:8000", CONFIGS / "certs")
    assert [step for step in range(200) if step in training.steps] == [0, 1, 2, 100]
    assert resolve_server_options({"config": CONFIGS / "gpu-host.toml"}).devices == ("cuda:0", "cuda:1")
    policy = resolve_server_options({"config": CONFIGS / "verdicts.toml"}).policy
    assert policy.tolerances[0] == Tolerance(("gelu", "gelu_backward"), ("float32",), atol=1e-3)
    assert isinstance(policy.known_issues[0], KnownIssue)


def test_an_argument_wins_over_the_environment_and_that_over_the_file(config, monkeypatch):
    monkeypatch.setenv("MSPROBE_CONFIG", str(config('[attach]\nserver="file:1"\nrun="file"\nsample="all"')))
    monkeypatch.setenv("MSPROBE_SERVER", "variable:2")
    monkeypatch.setenv("MSPROBE_RUN", "variable")
    options = resolve_attach_options({"server": "argument:3", "run": None})
    assert (options.server, options.run, options.sample) == ("argument:3", "variable", "all")
    assert resolve_attach_options({"record": "calls"}).server is None
    assert resolve_server_options({"port": 9, "config": config("[server]\nport=1\ninsecure=true")}).port == 9


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_a_file_saved_on_windows(config, encoding):
    assert resolve_attach_options({"config": config('[attach]\r\nrun = "模型"\r\n', encoding)}).run == "模型"


def test_an_empty_file_gets_a_warning(config):
    assert resolve_server_options({"config": config("# nothing")}).notes[0].endswith("sets nothing")


def test_letter_case_does_not_undo_a_tolerance(config):
    path = config('[[tolerance]]\noperator = "GELU"\ndtype = "FP32"\natol = 1')
    policy = resolve_server_options({"config": path}).policy
    assert tolerance_for(policy, "aten.gelu.default", torch.ones(1)).atol == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[attach]\nsampel = "all"', "[attach] has no key `sampel`; did you mean `sample`?"),
        ("[sever]\nport = 1", "no section [sever]; did you mean `server`?"),
        ("port = 1", "put it under [server]"),
        ('server = "gpu:1"', "put it under [attach]"),
        ('[server]\nport = "80"', "`port` in [server] is '80'; it must be a number from 0 to 65535"),
        ('[[tolerance]]\noperator = "mm"', "lacks `rtol` or `atol`"),
        ('[[tolerance]]\noperator = "mm"\nrtol = 1\ndtype = "flaot32"', "it must be a dtype"),
        ('[[known_issue]]\noperator = "mm"', "lacks `reason`"),
        ("[attach\n", "is not valid TOML"),
        ("[server]\r\nport =\u00a01", "line 2, column 7"),
        ("[attach]\nrun = \u201cjob\u201d", "line 2, column 7"),
        ('[[known_issue]]\noperator = "mm."\nreason = "x"', "it must be an operator's name"),
    ],
)
def test_a_mistake_gets_one_line_with_advice(config, text, words):
    with pytest.raises(MsprobeError) as raised:
        resolve_attach_options({"config": config(text)})
    assert words in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"sample": "some"}, "sample= is 'some'; it must be 'auto' or 'all'"),
        ({"steps": []}, "whole numbers from 0"),
        ({"steps": "3-1"}, "whole numbers from 0"),
        ({"ranks": -1}, "whole numbers from 0"),
        ({"include": 3}, "a list of strings"),
        ({"server": "gpu:1", "record": "calls"}, "leave one out"),
    ],
)
def test_a_wrong_argument_is_named(arguments, words):
    with pytest.raises(MsprobeError, match=words):
        resolve_attach_options(arguments)


@pytest.mark.parametrize(
    ("given", "expected"),
    [(3, [3]), ("0-2, 5", [0, 1, 2, 5]), ("6-", [6, 7]), (range(1, 8, 3), [1, 4, 7]), ({2, "4-5"}, [2, 4, 5])],
)
def test_numbers_in_every_spelling(given, expected):
    numbers = parsers.NumberRanges.parse(given)
    assert (
        [n for n in range(8) if n in numbers]
        == [n for n in range(8) if n in parsers.NumberRanges.parse(str(numbers))]
        == expected
    )
