"""Settings as a Chinese input method types them."""

import json

import pytest

from msprobe_lite.config import file
from msprobe_lite.config.command_options import SweepOptions, options_from_flags
from msprobe_lite.config.resolve import resolve_attach_options, resolve_server_options
from msprobe_lite.operators.patterns import any_match, operator_spellings


def full_width(text):
    """Return the text as it is typed in full-width mode."""
    return "".join("\u3000" if each == " " else chr(ord(each) + 0xFEE0) for each in text)


COMMA, COLON, STOP, ENUMERATION, DASH = full_width(","), full_width(":"), "\u3002", "\u3001", "\u2014" * 2


@pytest.mark.parametrize(
    ("key", "typed", "plain"),
    [
        ("steps", full_width("0-3, 10;100~"), "0-3,10,100-"),
        ("steps", f"1{ENUMERATION}3{DASH}5{COMMA}", "1,3-5"),
        ("ranks", [full_width("2"), full_width("4~5")], "2,4-5"),
        ("include", f"gelu{COMMA}silu{ENUMERATION}\u3000mm", "gelu,silu,mm"),
        ("server", f"10{STOP}0{STOP}0{STOP}1{COLON} 8000", "10.0.0.1:8000"),
        ("server", full_width("[::1]:80"), "[::1]:80"),
        ("step_bytes", full_width("1.5 GB"), "1.5GB"),
        ("overhead", f"2{STOP}5{full_width('%')}", "2.5%"),
        ("sample", full_width("all"), "all"),
    ],
)
def test_a_setting_in_full_width_is_the_plain_one(tmp_path, monkeypatch, key, typed, plain):
    expected = getattr(resolve_attach_options({key: plain}), key)
    (tmp_path / "c.toml").write_text(f"[attach]\n{key} = {json.dumps(typed, ensure_ascii=False)}", "gb18030")
    assert getattr(resolve_attach_options({key: typed}), key) == expected
    assert getattr(resolve_attach_options({"config": tmp_path / "c.toml"}), key) == expected
    monkeypatch.setenv(f"MSPROBE_{key.upper()}", typed if isinstance(typed, str) else COMMA.join(typed))
    assert getattr(resolve_attach_options({}), key) == expected


def test_the_lists_of_the_server_and_of_a_sweep_in_full_width():
    given = {
        "devices": full_width("cuda:0,cuda:1"),
        "cert_names": [f"a{COMMA}b"],
        "bench_modules": [f"x{STOP}y{COMMA}z"],
    }
    options = resolve_server_options(given)
    assert (options.devices, options.cert_names) == (("cuda:0", "cuda:1"), ("a", "b"))
    assert options.bench_modules == ("x.y", "z")
    flags = {"device": "cpu", "shapes": f"17\u00d733{COMMA}{full_width('4X4')}", "dtypes": full_width("fp32+bf16,fp16")}
    sweep = options_from_flags(SweepOptions, flags)
    assert (sweep.shapes, sweep.dtypes) == (((17, 33), (4, 4)), (("float32", "bfloat16"), ("float16",)))


def test_upstreams_config_in_full_width(tmp_path):
    def loaded(host, names):
        tensor = {"online_run_ut": True, "host": host, "port": 80, "tls_path": "", "list": names}
        (tmp_path / "config.json").write_text(json.dumps({"task": "tensor", "tensor": tensor}))
        return file.load_config(tmp_path / "config.json").attach

    assert loaded(full_width("::1"), [f"gelu{COMMA}silu"]) == loaded("::1", ["gelu", "silu"])


def test_a_pattern_matches_in_either_width():
    patterns = resolve_attach_options(
        {"include": [f"aten{COLON * 2}mm", f"编码{full_width('[1]')}", f"编码{COMMA}解码"]}
    ).include
    for names in (operator_spellings("aten.mm.default"), [f"编码{full_width('[1]')}"], [f"编码{COMMA}解码"]):
        assert any_match(names, patterns)
    assert not any_match(["编码", *operator_spellings("aten.bmm.default")], patterns)


@pytest.mark.parametrize(
    ("operator", "words"),
    [
        ("gleu", "`gelu`"),
        ("aten::addnm", "`addmm`"),
        ("*sofmax*", "did you mean `_softmax`"),
        ("layer_norm", "it runs as native_layer_norm"),
        ("zzz", "write one of your own with its namespace"),
        ("layer_norm, native_layer_norm", None),
        (f"GELU{COMMA}aten{COLON * 2}mm{COMMA}Aten.add_, aten.mm.default, *mm, _foreach_add_", None),
        ("npu_rms_norm, myops::colsum, watch.attention, Functional.linear, allreduce_", None),
    ],
)
def test_an_operator_pattern_that_can_match_nothing_gets_a_warning(tmp_path, operator, words):
    entries = (
        f'[[tolerance]]\noperator = "{operator}"\natol = 1\n[[known_issue]]\noperator = "{operator}"\nreason = "x"'
    )
    (tmp_path / "c.toml").write_text(entries, "utf-8")
    assert [words in note for note in file.load_config(tmp_path / "c.toml").notes] == ([True, True] if words else [])
