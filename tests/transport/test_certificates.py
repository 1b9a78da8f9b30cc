"""Tests making, issuing and revoking certificates, and encrypted keys."""

import shutil
import socket
import stat
import uuid
from types import SimpleNamespace

import pytest
from cryptography.x509 import load_pem_x509_certificate as load
from helpers.clients import FakeRank
from helpers.processes import run, wait_until

from msprobe_lite.records.codec.control import Hello, encode_message
from msprobe_lite.transport.connect import Address, open_connection
from msprobe_lite.transport.errors import TransportError
from msprobe_lite.transport.tls.certificates import covered_names, ensure_certificates, issue, revoke
from msprobe_lite.transport.tls.client import client_context
from msprobe_lite.transport.tls.server import MutualTLS

pytestmark = pytest.mark.oldest_dependencies


@pytest.mark.e2e
def test_the_command_fills_a_missing_folder_and_says_what_to_copy(tmp_path):
    done = run("msprobe-lite", "certs", "--cert-name", "gpu.example.com", "--cert-name", "192.0.2.7", cwd=tmp_path)
    assert done.returncode == 0
    assert "certs/ca.crt certs/client.crt certs/client.key" in done.stdout
    assert 'attach(model, server="gpu.example.com:8000", tls="certs/")' in done.stdout
    own = {socket.gethostname().lower(), "localhost", "127.0.0.1", "::1"}
    assert own | {"gpu.example.com", "192.0.2.7"} <= set(covered_names(tmp_path / "certs"))
    assert {stat.S_IMODE(key.stat().st_mode) for key in (tmp_path / "certs").glob("*.key")} == {0o600}


def test_adding_a_name_leaves_the_clients_files_valid(tmp_path):
    assert ensure_certificates(tmp_path) == "made"
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert ensure_certificates(tmp_path, ["localhost"]) == "kept"
    assert ensure_certificates(tmp_path, ["gpu.example.com"]) == "extended"
    assert [name for name, data in before.items() if (tmp_path / name).read_bytes() != data] == ["server.crt"]
    assert {"localhost", "gpu.example.com"} <= set(covered_names(tmp_path))


def test_a_half_filled_folder_is_not_overwritten(tmp_path):
    (tmp_path / "ca.crt").write_text("mine")
    with pytest.raises(TransportError, match=r"lacks server\.crt, server\.key"):
        ensure_certificates(tmp_path)
    assert (tmp_path / "ca.crt").read_text() == "mine"


def connect(server, folder):
    hello = encode_message(Hello(uuid.uuid4().hex, uuid.uuid4().hex))
    open_connection(Address.parse(server.address), client_context(folder), hello, print).socket.close()


def test_a_revoked_client_is_disconnected_at_once_and_the_others_go_on(server, caplog):
    folder = server.certs / "clients" / "team-a"
    assert "team-a/client.key" in run("msprobe-lite", "certs", server.certs, "--issue", "team-a").stdout
    assert stat.S_IMODE((folder / "client.key").stat().st_mode) == 0o600
    theirs, ours = FakeRank(SimpleNamespace(address=server.address, certs=folder), job="a"), FakeRank(server, job="b")
    assert run("msprobe-lite", "certs", server.certs, "--revoke", "team-a").returncode == 0
    wait_until(lambda: "this client's certificate is revoked" in caplog.text)
    theirs.frame_client.close()
    with pytest.raises(TransportError, match="this client's certificate is revoked"):
        connect(server, folder)
    ours.send(1)
    ours.finish()
    connect(server, issue(server.certs, "team-a"))


def test_a_client_refuses_every_certificate_that_the_revoked_server_key_had(server, tmp_path):
    folder = shutil.copytree(server.certs, tmp_path / "certs")
    ensure_certificates(folder, ["gpu.example.com"])
    connect(server, folder)
    revoke(folder, "server")
    with pytest.raises(TransportError, match="the server's certificate is revoked"):
        connect(server, folder)
    with pytest.raises(TransportError, match="--issue server"):
        MutualTLS(folder)
    MutualTLS(issue(folder, "server"))
    assert "gpu.example.com" in covered_names(folder)


def test_a_damaged_list_or_that_of_another_ca_never_lifts_a_revocation(tmp_path, caplog):
    own, other = tmp_path / "own", tmp_path / "other"
    for folder in (own, other):
        ensure_certificates(folder)
        revoke(folder, "client")
    revocations = MutualTLS(own).revocations
    for text in (b"", (other / "crl.pem").read_bytes()):
        (own / "crl.pem").write_bytes(text)
        revocations.refresh()
        assert [issuer for issuer, _ in revocations.revoked] == [load((own / "ca.crt").read_bytes()).subject]
        with pytest.raises(TransportError, match=r"crl\.pem cannot be used"):
            MutualTLS(own)
    assert caplog.text.count("the previous list applies") == 2


@pytest.mark.parametrize(("name", "message"), [("../x", "cannot name"), ("client", "valid until it is revoked")])
def test_a_bad_name_or_a_valid_certificate_is_not_issued(tmp_path, name, message):
    ensure_certificates(tmp_path)
    with pytest.raises(TransportError, match=message):
        issue(tmp_path, name)


@pytest.mark.parametrize("use", [client_context, MutualTLS, lambda folder: issue(folder, "further")])
def test_an_encrypted_key_needs_its_password_and_never_prompts(tmp_path, monkeypatch, use):
    monkeypatch.setenv("MSPROBE_KEY_PASSWORD", "sésame")
    ensure_certificates(folder := tmp_path / "certs")
    assert [b"ENCRYPTED" in key.read_bytes() for key in folder.glob("*.key")] == [True] * 3
    for password, message in (("wrong", "the password does not open"), ("", "is encrypted; set MSPROBE_KEY_PASSWORD")):
        monkeypatch.setenv("MSPROBE_KEY_PASSWORD", password)
        with pytest.raises(TransportError, match=message):
            use(folder)
    (tmp_path / "password").write_text("sésame\n", encoding="utf-8")
    monkeypatch.setenv("MSPROBE_KEY_PASSWORD_FILE", str(tmp_path / "password"))
    use(folder)


def test_a_key_that_others_can_read_gets_a_warning(tmp_path, caplog):
    ensure_certificates(tmp_path)
    client_context(tmp_path)
    assert not caplog.text
    (tmp_path / "client.key").chmod(0o644)
    client_context(tmp_path)
    assert "chmod 600" in caplog.text
