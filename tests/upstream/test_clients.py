"""The real mindstudio-probe 1.0.3 and 8.1.2, unedited, against our server. `make test` installs them."""

import contextlib
import itertools
import json
import os
import pty
import signal
import subprocess
import sys
import tty
from datetime import datetime, timedelta, timezone
from importlib import metadata

import pytest
import tomli
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from helpers.files import PROGRAMS, ROOT, UPSTREAM, read_csv, status_of
from helpers.processes import ServerProcess, run, wait_until

pytestmark = [
    pytest.mark.upstream,
    pytest.mark.skipif(not (UPSTREAM / "installed").exists(), reason="`make test` installs mindstudio-probe"),
]

PASSPHRASE = b"open sesame"
FORWARD = {"Functional.linear.0", "Functional.layer_norm.0", "Functional.gelu.0", "Functional.cross_entropy.0"}


def write_pair(folder, name, authority=None, passphrase=None):
    """RSA, with no host name, as upstream's manual makes them. Without an authority it signs itself."""
    key, now = rsa.generate_private_key(65537, 2048), datetime.now(timezone.utc)
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    issuer, signer = authority or (subject, key)
    dates = now - timedelta(1), now + timedelta(1)
    builder = x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number(), *dates)
    builder = builder.add_extension(x509.BasicConstraints(ca=authority is None, path_length=None), critical=True)
    lock = serialization.BestAvailableEncryption(passphrase) if passphrase else serialization.NoEncryption()
    pem = serialization.Encoding.PEM
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.crt").write_bytes(builder.sign(signer, hashes.SHA256()).public_bytes(pem))
    (folder / f"{name}.key").write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, lock))
    (folder / f"{name}.key").chmod(0o600)
    return subject, key


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    (folder / "nfs").mkdir()
    with ServerProcess(folder, "--nfs", folder / "nfs", tls=False) as server:
        server.nfs = folder / "nfs"
        yield server


@pytest.fixture(scope="module")
def mutual(tmp_path_factory):
    """8.1.2's folder."""
    folder = tmp_path_factory.mktemp("mutual")
    authority = write_pair(folder / "certs", "ca")
    write_pair(folder / "certs", "server", authority)
    write_pair(folder / "certs", "client", authority, PASSPHRASE)
    with ServerProcess(folder) as server:
        yield server


@contextlib.contextmanager
def client(release, server, folder, **link):
    link = {"host": "127.0.0.1", "port": server.port, "tls_path": "", "nfs_path": ""} | link
    tensor = {"scope": [], "list": [], "data_mode": ["all"], "online_run_ut": True} | link
    config = {"task": "tensor", "dump_path": str(folder), "rank": [], "step": [0, 1], "level": "L1", "tensor": tensor}
    (folder / "config.json").write_text(json.dumps(config, default=str))
    environment = os.environ | {"PYTHONPATH": f"{UPSTREAM / release}{os.pathsep}{UPSTREAM / 'libraries'}"}
    # 8.1.2 reads its passphrase from a terminal. 1.0.3 may kill its parent, so that is a shell.
    keyboard, terminal = pty.openpty()
    tty.setraw(terminal)
    command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, PROGRAMS / "upstream_client.py", "config.json"]
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=environment, stdin=terminal, stdout=log, stderr=log, start_new_session=True
        )
    process.log, process.keyboard = folder / "log", keyboard
    try:
        yield process
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.close(keyboard)
        os.close(terminal)


def rows_of_a_run(release, server, folder, **link):
    before, start = set(server.out.glob("*result*.csv")), len(server.output)
    with client(release, server, folder, **link) as process:
        if release == "8.1.2" and link.get("tls_path"):
            type_passphrase(process)
        assert process.wait(120) == 0, process.log.read_text()
    assert "the script has ended" in process.log.read_text()
    wait_until(lambda: "result_" in server.output[start:])
    assert "incomplete" not in server.output[start:]
    (path,) = set(server.out.glob("*result*.csv")) - before
    return [row | {"status": status_of(row)} for row in read_csv(path)]


def type_passphrase(process):
    """The prompt throws away what was typed ahead, so each key is pressed until it shows."""

    def has_shown(key, is_shown):
        assert process.poll() is None, process.log.read_text()
        os.write(process.keyboard, bytes([key]))
        with contextlib.suppress(AssertionError):
            return wait_until(lambda: is_shown(process.log.read_text().partition("Enter your password: ")[2]), 2)

    wait_until(lambda: "Enter your password" in process.log.read_text() or process.poll() is not None)
    for count, key in enumerate(PASSPHRASE, 1):
        wait_until(lambda: has_shown(key, lambda text: text.startswith("*" * count)))  # noqa: B023
    wait_until(lambda: has_shown(ord("\r"), lambda text: "\n" in text))


def assert_only_the_tampered_call_is_blamed(rows):
    blamed = [(row["API Name"], row["Step"], row["status"]) for row in rows if row["status"] not in ("pass", "SKIP")]
    assert blamed == [("Torch.tanh.0", "1", "error")]
    assert {row["API Name"] for row in rows if row["status"] == "pass"} >= FORWARD
    assert all(row["Message"] for row in rows if row["status"] == "SKIP")


def reasons(rows, api):
    return [row["Message"] for row in rows if row["API Name"].startswith(f"{api}.") and row["status"] == "SKIP"]


def test_1_0_3_over_tcp(plain, tmp_path):
    rows = rows_of_a_run("1.0.3", plain, tmp_path)
    assert_only_the_tampered_call_is_blamed(rows)
    log = (tmp_path / "log").read_text()
    assert len(rows) == log.count("tools is dumping api") - log.count("can not be saved")
    assert ["in place" in reason for reason in reasons(rows, "Tensor.mul_")] == [True, True]
    assert ["gradients that 1.0.3 sends" in reason for reason in reasons(rows, "Functional.linear")] == [True]


def test_8_1_2_over_tcp(plain, tmp_path):
    rows = rows_of_a_run("8.1.2", plain, tmp_path)
    assert_only_the_tampered_call_is_blamed(rows)
    backward = {row["API Name"] for row in rows if row["Backward Test Success"] == "pass"}
    assert backward >= {"Aten.mm.0", "Aten.gelu_backward.0", "Aten.native_layer_norm_backward.0"}
    assert ["in place" in reason for reason in reasons(rows, "Tensor.mul_")] == [True, True]
    assert {"8.1.2 also sends" in reason for reason in reasons(rows, "Tensor.stride")} == {True}


@pytest.mark.parametrize("release", ["1.0.3", "8.1.2"])
def test_through_a_shared_folder(release, plain, tmp_path):
    assert_only_the_tampered_call_is_blamed(rows_of_a_run(release, plain, tmp_path, nfs_path=plain.nfs))
    assert not list(plain.nfs.iterdir())


def test_8_1_2_over_tls(mutual, tmp_path):
    assert_only_the_tampered_call_is_blamed(rows_of_a_run("8.1.2", mutual, tmp_path, tls_path=mutual.certs))


def test_1_0_3_over_tls_is_refused_and_the_flag_is_named(mutual, tmp_path):
    write_pair(tmp_path / "certs", "client")
    before = set(mutual.out.glob("*.csv"))
    with client("1.0.3", mutual, tmp_path, tls_path=tmp_path / "certs"):
        wait_until(lambda: "--anonymous-clients admits it" in mutual.output)
    assert set(mutual.out.glob("*.csv")) == before


def test_1_0_3_over_tls_is_admitted_with_the_flag(tmp_path):
    write_pair(tmp_path / "certs", "server")
    write_pair(tmp_path / "certs", "client")
    with ServerProcess(tmp_path, "--anonymous-clients") as server:
        assert_only_the_tampered_call_is_blamed(rows_of_a_run("1.0.3", server, tmp_path, tls_path=server.certs))


@pytest.mark.parametrize("release", ["1.0.3", "8.1.2"])
def test_upstreams_package_and_ours_share_no_file_and_both_import(release):
    (theirs,) = metadata.distributions(path=[str(UPSTREAM / release)])
    ours = tomli.loads((ROOT / "pyproject.toml").read_text())
    installed = {*ours["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"], *ours["project"]["scripts"]}
    assert installed.isdisjoint({file.parts[0] for file in theirs.files} | theirs.entry_points.names)
    script = "import msprobe, msprobe_lite; print(msprobe.__path__[0], msprobe_lite.attach.__name__)"
    for folders in itertools.permutations([ROOT, UPSTREAM / release]):
        done = run(
            sys.executable,
            "-c",
            script,
            cwd=PROGRAMS,
            env={"PYTHONPATH": os.pathsep.join(map(str, [*folders, UPSTREAM / "libraries"]))},
        )
        assert done.stdout == f"{UPSTREAM / release / 'msprobe'} attach\n", done.stderr
