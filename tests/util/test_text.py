"""Text files as people save them, and password files in particular."""

import os
import random
import string

import pytest
from cryptography.hazmat.primitives import serialization

from msprobe_lite.transport.errors import TransportError
from msprobe_lite.transport.tls.certificates import ensure_certificates, issue, load_key
from msprobe_lite.transport.tls.client import client_context
from msprobe_lite.transport.tls.passwords import PASSWORD_FILE_VARIABLE, PASSWORD_VARIABLE
from msprobe_lite.util.text import UnreadableFile, decode_text, read_text

pytestmark = pytest.mark.oldest_dependencies


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "gbk"]


@pytest.fixture
def password_file(tmp_path, monkeypatch):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)
    monkeypatch.setenv(PASSWORD_FILE_VARIABLE, str(tmp_path / "password"))
    return tmp_path / "password"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_short_texts_full_of_symbols_are_read_as_written(tmp_path, encoding):
    choose = random.Random(0).choices
    for alphabet in (string.punctuation, "éüßñç€£¥§aB3", "пароль密码训练推理!@#😀パス"):
        for text in ("".join(choose(alphabet, k=length)) for length in range(17) for _ in range(10)):
            assert decode_text(text.encode(encoding), tmp_path) == text


@pytest.mark.parametrize("text", ["密码", "训练!@#$%^&*", "# coding: utf-8\r\n模型", "a" * 9000 + "模型"])
def test_gbk_is_read(tmp_path, text):
    assert decode_text(text.encode("gbk"), tmp_path) == text


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\x89PNG\xff\xff", "is not text in UTF-8, GBK, or UTF-16"),
        ("port".encode("utf-16-le"), "UTF-16 with a BOM"),
        (b"a" * (2**20 + 1), "is over 1 MiB"),
    ],
    ids=["binary", "no BOM", "large"],
)
def test_what_is_not_text_is_refused(tmp_path, data, words):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(UnreadableFile, match=words):
        read_text(tmp_path / "file", 2**20)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_password_does_not_depend_on_how_its_file_was_saved(tmp_path, password_file, encoding):
    password_file.write_bytes("密码 !1\r\nsecond line\r\n".encode(encoding))
    ensure_certificates(tmp_path / "certs")
    key = serialization.load_pem_private_key((tmp_path / "certs/ca.key").read_bytes(), "密码 !1".encode())
    assert load_key(tmp_path / "certs/ca.key").private_numbers() == key.private_numbers()


@pytest.mark.parametrize("line", [*map("密码 !1".encode, ENCODINGS), b"\xff\x00\x81", b" "])
def test_a_key_encrypted_with_the_undecoded_line_still_opens(tmp_path, password_file, monkeypatch, line):
    with monkeypatch.context() as plain:
        plain.delenv(PASSWORD_FILE_VARIABLE)
        ensure_certificates(folder := tmp_path / "certs")
    key = load_key(folder / "client.key")
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(line)
    (folder / "client.key").write_bytes(key.private_bytes(*form))
    password_file.write_bytes(line + (b"" if line.startswith(b"\xff\xfe") else b"\r\n"))
    assert load_key(folder / "client.key").private_numbers() == key.private_numbers()
    client_context(folder)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", ["", "\n", "\r\nsecret\r\n", " \t\nsecret", "\u3000\n"])
def test_an_empty_first_line_makes_no_keys(tmp_path, password_file, text, encoding):
    password_file.write_bytes(text.encode(encoding))
    with pytest.raises(TransportError, match=r"the first line of .* is empty"):
        ensure_certificates(tmp_path / "certs")
    assert not (tmp_path / "certs").exists()


@pytest.mark.parametrize(
    ("variable", "value"), [(PASSWORD_VARIABLE, ""), (PASSWORD_VARIABLE, "  "), (PASSWORD_FILE_VARIABLE, "")]
)
def test_an_empty_variable_makes_no_keys(tmp_path, monkeypatch, variable, value):
    ensure_certificates(tmp_path / "old")
    monkeypatch.setenv(variable, value)
    for make in (lambda: ensure_certificates(tmp_path / "new"), lambda: issue(tmp_path / "old", "further")):
        with pytest.raises(TransportError, match=f"{variable} is empty"):
            make()
    assert sorted(key.name for key in tmp_path.rglob("*.key")) == ["ca.key", "client.key", "server.key"]


def test_a_password_from_a_pipe_encrypts_every_key(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.write(writer, b"secret\n")
    os.close(writer)
    monkeypatch.setenv(PASSWORD_FILE_VARIABLE, f"/dev/fd/{reader}")
    ensure_certificates(tmp_path)
    os.close(reader)
    assert [b"ENCRYPTED" in key.read_bytes() for key in tmp_path.glob("*.key")] == [True] * 3
