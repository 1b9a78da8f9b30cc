"""`attach`, against a real server over TLS."""

import shutil
import signal
import socket
import threading

import pytest
import torch
from helpers.files import read_csv
from helpers.processes import ServerProcess, run, wait_until
from torch import nn

import msprobe_lite as msprobe
from msprobe_lite.client.server_connection import Timeouts
from msprobe_lite.testing import inject
from msprobe_lite.testing.injection import _FaultyDevice
from msprobe_lite.testing.stripes import StripeNet, train
from msprobe_lite.transport import client, connect
from msprobe_lite.transport.tls.certificates import ensure_certificates

pytestmark = pytest.mark.e2e


def test_a_healthy_run_is_clean_and_every_call_has_a_row(server, capsys):
    model = StripeNet()
    with msprobe.attach(model, **server.options, sample="all") as session:
        train(model, 2)
    summary = session.summary
    rows = read_csv(summary.files[0])
    assert summary.ok
    assert len(rows) == len({row["API Name"] for row in rows}) == summary.checked == summary.tally.sent > 200
    assert {row["Phase"] for row in rows if row["Backward Test Success"] == "pass"} == {"backward"}
    line = f"{summary.checked} checked, 0 not sampled, 0 skipped"
    assert line in capsys.readouterr().err
    wait_until(lambda: line in server.output)


def test_a_fault_is_reported_on_both_hosts_and_its_call_is_rerun(server, capsys):
    model = StripeNet()
    with inject("F01"), msprobe.attach(model, **server.options, sample="all") as session:
        train(model, 2)
        wait_until(lambda: session.summary.errors)
        losses = train(model, 2)
    (finding,) = session.summary.findings
    assert (finding.operator, finding.module, finding.repeats) == ("Aten.hardswish_backward", "features.5", True)
    assert "suspect the kernel" in capsys.readouterr().err
    wait_until(lambda: finding.message in server.output)

    unchecked = StripeNet()
    with inject("F01"):
        train(unchecked, 2)
        assert train(unchecked, 2) == losses


def test_a_nondeterministic_fault_is_reported_as_such(server):
    noise = torch.Generator()

    def flaky(kernel, weight, other):
        return kernel(weight, other).add_(torch.rand((), generator=noise))

    x = torch.ones(5)
    with _FaultyDevice({"mul_": flaky}), msprobe.attach(**server.options) as session:
        x.mul_(1.0)
        wait_until(lambda: session.summary.errors)
        session.step()  # `auto` checks step 1 only because of the wrong call
        x.mul_(1.0)
    (finding,) = session.summary.findings
    assert finding.repeats is False
    assert "differ in 5 elements" in finding.rerun


def test_a_random_operator_is_never_rerun(server):
    def generator_states():
        torch.manual_seed(0)
        for _ in range(2):
            nn.functional.dropout(torch.ones(4000))
            yield torch.get_rng_state()

    with inject("F15"):
        expected = list(generator_states())
        with msprobe.attach(**server.options, sample="all") as session:
            for state, expected_state in zip(generator_states(), expected, strict=True):
                assert state.tolist() == expected_state.tolist()
                wait_until(lambda: session.summary.errors)
    assert [finding.repeats for finding in session.summary.findings] == [None]


def test_the_csvs_grow_during_the_run(server):
    with msprobe.attach(**server.options) as session:
        torch.ones(3).exp()
        wait_until(lambda: session.summary.checked == 2)
        assert [row["API Name"] for row in read_csv(session.summary.files[0])] == ["Aten.ones.0", "Aten.exp.0"]


def test_options_come_from_the_environment_and_a_second_attach_replaces_the_first(server, monkeypatch):
    monkeypatch.setenv("MSPROBE_SERVER", server.address)
    monkeypatch.setenv("MSPROBE_TLS", str(server.certs))
    first = msprobe.attach()
    x = torch.ones(3)
    with msprobe.attach(include="exp") as second:
        x.exp().sin()
    assert (first.summary.checked, first.summary.ok) == (1, True)
    assert (second.summary.checked, second.summary.not_sampled) == (1, 1)


def test_a_run_that_checked_nothing_is_not_clean(server):
    with msprobe.attach(**server.options, steps=5) as session:
        torch.ones(3)
    assert not session.summary.ok


def test_restarts_under_one_name_share_their_reports(server):
    summaries = []
    for _ in range(2):
        with msprobe.attach(**server.options, run="../a name") as session:
            torch.ones(3)
        summaries.append(session.summary)
    assert summaries[0].files == summaries[1].files
    assert [row["API Name"] for row in read_csv(summaries[1].files[0])] == ["Aten.ones.0", "Aten.ones.1"]


def test_close_from_another_thread_waits_for_the_verdicts(server):
    session = msprobe.attach(**server.options)
    torch.ones(3)
    thread = threading.Thread(target=session.close)
    thread.start()
    thread.join()
    assert session.summary.ok
    nn.Identity()(None)


def test_a_recording_gives_the_same_rows_as_a_live_server(server, tmp_path):
    def session_of(**options):
        model = StripeNet()
        with inject("F01"), msprobe.attach(model, sample="all", **options) as session:
            train(model, 1)
        return session

    live = session_of(**server.options).summary
    assert not session_of(record=tmp_path / "calls").summary.ok
    done = run("msprobe-lite", "check", tmp_path / "calls", "--out", tmp_path / "out", "--devices", "cpu", "-q")
    assert (done.returncode, done.stderr) == (1, "")
    assert "Aten.hardswish_backward" in done.stdout
    for kind, path in zip(("result", "details"), live.files, strict=True):
        (offline,) = (tmp_path / "out").glob(f"api_precision_compare_{kind}_*_rank0.csv")
        assert read_csv(offline) == read_csv(path)


@pytest.mark.parametrize(
    ("damage", "text"),
    [(lambda data: data[:-2000], "cut short"), (lambda data: data[:-2000] + b"?" + data[-1999:], "is damaged")],
)
def test_a_damaged_recording_is_checked_as_far_as_it_goes_and_is_not_clean(tmp_path, damage, text):
    with msprobe.attach(record=tmp_path / "calls"):
        torch.ones(3).exp().repeat(500)
    (path,) = (tmp_path / "calls").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    done = run("msprobe-lite", "check", path, "--out", tmp_path / "out")
    assert done.returncode == 2
    assert text in done.stdout + done.stderr
    assert "2 checked" in done.stdout


def test_the_embedded_server_obeys_the_config_and_leaves_nothing_behind(tmp_path):
    config = tmp_path / "config.toml"
    config.write_text('[[known_issue]]\noperator = "hardswish_backward"\nreason = "reported"')
    model = StripeNet()
    with inject("F01"), msprobe.attach(model, out=tmp_path / "out", config=config) as session:
        train(model, 1)
    assert session.summary.ok
    assert [(finding.status, finding.operator) for finding in session.summary.findings] == [
        ("accepted", "Aten.hardswish_backward")
    ]
    wait_until(lambda: any((tmp_path / "out").glob("*.html")))
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".csv", ".html", ".sqlite", ".lock", ".evidence"}


@pytest.mark.parametrize("sample", ["auto", "all"])
def test_training_goes_on_when_the_server_dies_and_the_summary_says_so(tmp_path, monkeypatch, capsys, sample):
    monkeypatch.setattr(client, "BUFFER_BYTES", 200_000)
    model, dying = StripeNet(), ServerProcess(tmp_path, tls=False)
    with msprobe.attach(model, **dying.options, sample=sample) as session:
        session._attachment.sink.destination.timeouts = Timeouts(gone=0.5, buffer_full=0.2 if sample == "all" else 1000)
        dying.stop(9)
        losses = train(model, 3)
    assert losses == train(StripeNet(), 3)
    assert session.summary.exit_status == 2
    assert bool(session.summary.dropped) == (sample == "all")
    assert ("sampling was reduced because the server was slow or gone" in capsys.readouterr().err) == (sample == "auto")
    assert "is gone" in session.summary.incomplete


def attach_error(**options):
    with pytest.raises(msprobe.MsprobeError) as raised:
        msprobe.attach(**options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


def test_attach_raises_if_it_cannot_connect(server, tmp_path, monkeypatch):
    monkeypatch.setattr(connect, "CONNECT_SECONDS", 1.0)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        assert "nothing listens on that port" in attach_error(server=address)
        ours.listen()
        assert "no answer in 1 s" in attach_error(server=address)
    assert "pass tls=" in attach_error(server=server.address)
    assert "lacks ca.crt, client.crt, client.key" in attach_error(server=server.address, tls=tmp_path)


def test_each_side_verifies_the_other(server, tmp_path):
    ensure_certificates(tmp_path)
    assert "the server's certificate is not trusted here" in attach_error(server=server.address, tls=tmp_path)
    (tmp_path / "ca.crt").write_bytes((server.certs / "ca.crt").read_bytes())
    assert "rejected this client's certificate" in attach_error(server=server.address, tls=tmp_path)


def test_attach_raises_for_a_bad_model_or_output_folder(tmp_path):
    (tmp_path / "file").touch()
    assert "model is a str" in attach_error(model="gpu-host:8000")
    assert "cannot write to" in attach_error(out=tmp_path / "file" / "reports")


def test_a_signal_handler_may_close_during_a_send(tmp_path, monkeypatch):
    session = msprobe.attach(record=tmp_path, sample="all")
    outbox = session._attachment.sink.destination._outbox
    send = outbox.send
    monkeypatch.setattr(outbox, "send", lambda *frame: (signal.raise_signal(signal.SIGUSR1), send(*frame)))
    previous = signal.signal(signal.SIGUSR1, lambda *_: session.close())
    try:
        torch.ones(2).exp()
        session.close()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    nn.Identity()(None)
    assert (session.summary.tally.sent, len(session.summary.files)) == (1, 1)


def test_the_output_folder_may_be_deleted_between_runs(tmp_path):
    with ServerProcess(tmp_path, tls=False) as server:
        shutil.rmtree(server.out)
        with msprobe.attach(**server.options) as session:
            torch.ones(2)
    assert len(read_csv(session.summary.files[0])) == 1
