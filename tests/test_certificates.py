import shutil
import socket
import stat
import uuid
from types import SimpleNamespace

import pytest
from clients import Rank
from cryptography.x509 import load_pem_x509_certificate as load
from support import run, wait_until

from msprobe_lite.records.messages import Hello, encode_message
from msprobe_lite.transport.certificates import covered_names, ensure_certificates, issue, revoke
from msprobe_lite.transport.dialing import Address, dial
from msprobe_lite.transport.errors import LinkError
from msprobe_lite.transport.server_tls import MutualTLS
from msprobe_lite.transport.tls import client_context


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


def greet(server, folder):
    hello = encode_message(Hello(uuid.uuid4().hex, uuid.uuid4().hex))
    dial(Address.parse(server.address), client_context(folder), hello, print).socket.close()


def test_a_revoked_client_is_cut_off_at_once_and_the_others_go_on(server, caplog):
    folder = server.certs / "clients" / "team-a"
    assert "team-a/client.key" in run("msprobe-lite", "certs", server.certs, "--issue", "team-a").stdout
    assert stat.S_IMODE((folder / "client.key").stat().st_mode) == 0o600
    theirs, ours = Rank(SimpleNamespace(address=server.address, certs=folder), job="a"), Rank(server, job="b")
    assert run("msprobe-lite", "certs", server.certs, "--revoke", "team-a").returncode == 0
    wait_until(lambda: "this client's certificate is revoked" in caplog.text)
    theirs.outlet._link.close()
    with pytest.raises(LinkError, match="this client's certificate is revoked"):
        greet(server, folder)
    ours.send(1)
    ours.finish()
    greet(server, issue(server.certs, "team-a"))


def test_a_client_refuses_every_certificate_that_the_revoked_server_key_had(server, tmp_path):
    folder = shutil.copytree(server.certs, tmp_path / "certs")
    ensure_certificates(folder, ["gpu.example.com"])
    greet(server, folder)
    revoke(folder, "server")
    with pytest.raises(LinkError, match="the server's certificate is revoked"):
        greet(server, folder)
    with pytest.raises(LinkError, match="--issue server"):
        MutualTLS(folder)
    MutualTLS(issue(folder, "server"))
    assert "gpu.example.com" in covered_names(folder)


def test_a_list_that_is_damaged_or_anothers_never_lifts_a_revocation(tmp_path, caplog):
    own, other = tmp_path / "own", tmp_path / "other"
    for folder in (own, other):
        ensure_certificates(folder)
        revoke(folder, "client")
    revocations = MutualTLS(own).revocations
    for text in (b"", (other / "crl.pem").read_bytes()):
        (own / "crl.pem").write_bytes(text)
        revocations.refresh()
        assert [issuer for issuer, _ in revocations.revoked] == [load((own / "ca.crt").read_bytes()).subject]
        with pytest.raises(LinkError, match=r"crl\.pem cannot be used"):
            MutualTLS(own)
    assert caplog.text.count("the list before it holds") == 2


@pytest.mark.parametrize(("name", "words"), [("../x", "cannot name"), ("client", "valid until it is revoked")])
def test_what_is_not_issued(tmp_path, name, words):
    ensure_certificates(tmp_path)
    with pytest.raises(LinkError, match=words):
        issue(tmp_path, name)


@pytest.mark.parametrize("use", [client_context, MutualTLS, lambda folder: issue(folder, "further")])
def test_an_encrypted_key_needs_its_password_and_nobody_is_asked(tmp_path, monkeypatch, use):
    monkeypatch.setenv("MSPROBE_KEY_PASSWORD", "sésame")
    ensure_certificates(folder := tmp_path / "certs")
    assert [b"ENCRYPTED" in key.read_bytes() for key in folder.glob("*.key")] == [True] * 3
    for password, words in (("wrong", "the password does not open"), ("", "is encrypted; set MSPROBE_KEY_PASSWORD")):
        monkeypatch.setenv("MSPROBE_KEY_PASSWORD", password)
        with pytest.raises(LinkError, match=words):
            use(folder)
    (tmp_path / "password").write_text("sésame\n", encoding="utf-8")
    monkeypatch.setenv("MSPROBE_KEY_PASSWORD_FILE", str(tmp_path / "password"))
    use(folder)


def test_a_key_that_others_can_read_is_pointed_out(tmp_path, caplog):
    ensure_certificates(tmp_path)
    client_context(tmp_path)
    assert not caplog.text
    (tmp_path / "client.key").chmod(0o644)
    client_context(tmp_path)
    assert "chmod 600" in caplog.text
