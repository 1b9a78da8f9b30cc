import socket
import stat

import pytest
from support import run

from msprobe_lite.transport.certificates import covered_names, ensure_certificates
from msprobe_lite.transport.errors import LinkError


def test_the_command_fills_a_missing_folder_and_says_what_to_copy(tmp_path):
    done = run("msprobe-lite", "certs", "--cert-name", "gpu.example.com", "--cert-name", "192.0.2.7", cwd=tmp_path)
    assert done.returncode == 0
    assert "certs/ca.crt certs/client.crt certs/client.key" in done.stdout
    assert 'attach(model, server="gpu.example.com:8000", tls="certs/")' in done.stdout
    own = {socket.gethostname().lower(), "localhost", "127.0.0.1", "::1"}
    assert own | {"gpu.example.com", "192.0.2.7"} <= set(covered_names(tmp_path / "certs"))
    assert {stat.S_IMODE(key.stat().st_mode) for key in (tmp_path / "certs").glob("*.key")} == {0o600}


def test_a_further_name_leaves_what_clients_hold_valid(tmp_path):
    assert ensure_certificates(tmp_path) == "made"
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert ensure_certificates(tmp_path, ["localhost"]) == "kept"
    assert ensure_certificates(tmp_path, ["gpu.example.com"]) == "extended"
    assert [name for name, data in before.items() if (tmp_path / name).read_bytes() != data] == ["server.crt"]
    assert {"localhost", "gpu.example.com"} <= set(covered_names(tmp_path))


def test_a_half_filled_folder_is_not_overwritten(tmp_path):
    (tmp_path / "ca.crt").write_text("mine")
    with pytest.raises(LinkError, match=r"lacks server\.crt, server\.key"):
        ensure_certificates(tmp_path)
    assert (tmp_path / "ca.crt").read_text() == "mine"
