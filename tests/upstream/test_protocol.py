"""mindstudio-probe's frames and pickles, without its clients."""

import collections
import io
import os
import pickle
import random
import socket
import sys
import zipfile

import numpy
import pytest
import torch
from helpers.files import DATA, read_csv
from helpers.processes import ServerProcess, wait_until
from helpers.upstream import check_pickle, frame, pickled
from hypothesis import given
from hypothesis import strategies as st
from twisted.internet.task import Clock

from msprobe_lite.errors import FormatError
from msprobe_lite.records.result import Status
from msprobe_lite.service.protocols import ProtocolDetector
from msprobe_lite.transport.server.protocol import IDLE_SECONDS
from msprobe_lite.transport.server.stream import RemoteHost
from msprobe_lite.transport.server.upstream_keepalive import FILLER, MAX_FILLERS, UpstreamKeepalive
from msprobe_lite.upstream.api.tensors import TensorBuilder
from msprobe_lite.upstream.protocol.safe_pickle import read_pickle
from msprobe_lite.upstream.protocol.stream import KILL, STOP, STOP_DELAY_SECONDS

RELEASES = ("1.0.3", "8.1.2")
X = torch.linspace(-2, 2, 12).view(3, 4)


def sample_stream(release):
    return b"".join(path.read_bytes() for path in sorted((DATA / "upstream_wire" / release).glob("[0-9]*.bin")))


def sample_replies(release):
    return (DATA / "upstream_wire" / release / "replies.bin").read_bytes()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("plain"), tls=False) as server:
        yield server


def exchange(server, stream):
    """What the server answers until it hangs up, and the rows of the run."""
    before, start = set(server.out.glob("*result*.csv")), len(server.output)
    with socket.create_connection(("127.0.0.1", server.port), 60) as connection:
        connection.sendall(stream)
        replies = connection.makefile("rb").read()
    wait_until(lambda: "result_" in server.output[start:])
    (path,) = set(server.out.glob("*result*.csv")) - before
    rows = read_csv(path)
    sides = ("Forward Test Success", "Backward Test Success")
    return replies, [(row["API Name"], "".join(map(row.get, sides)).strip(), row["Message"]) for row in rows]


@pytest.mark.parametrize(
    ("release", "passing", "skipped"),
    [
        ("1.0.3", "Tensor.__getitem__.0", {"Functional.linear.0": "gradients that 1.0.3 sends"}),
        ("8.1.2", "Aten.mm.0", {"Tensor.to.0": "8.1.2 also sends"}),
    ],
)
def test_upstream_frames_get_the_replies_of_upstreams_server(plain, release, passing, skipped):
    replies, rows = exchange(plain, sample_stream(release))
    assert replies == sample_replies(release)
    passed = {name for name, status, _ in rows if status == "pass"}
    assert passed == {"Functional.linear.0", "Torch.softmax.0", "Torch.topk.0", passing}
    reasons, due = (
        {name: why for name, status, why in rows if status == "SKIP"},
        skipped | {"Tensor.add_.0": "in place"},
    )
    assert len(rows) == 6 and all(words in reasons[name] for name, words in due.items())


@pytest.mark.parametrize("release", RELEASES)
def test_a_damaged_frame_is_asked_for_again_and_a_repeat_is_checked_once(plain, release):
    whole = frame(pickled("Torch.exp.0", (X,), {}, X.exp(), release=release), 0, release=release)
    damaged = whole[:-1] + bytes([whole[-1] ^ 1])
    replies, rows = exchange(plain, damaged + whole + whole + frame(STOP, 1, release=release))
    assert [replies[n : n + 5] for n in range(0, len(replies), 29)] == b"ERROR OK___ OK___ OVER_ KILL_".split()
    assert rows == [("Torch.exp.0", "pass", "")]


class Nowhere:
    def __init__(self, send_note):
        self.begin = self.write = self.accept = self.flush = self.discard = self.close = lambda *_: None


def feed(detector, chunks, remote=None):
    opening, opened, sent = b"", None, []
    for chunk in chunks:
        if opened is None:
            chunk = opening = opening + chunk
            opened = detector.open_stream(opening, remote or RemoteHost("host"), sent.append)
        if opened is not None:
            opened.feed(chunk)
    return opened, sent


@given(st.sampled_from(RELEASES), st.integers(1, 200))
def test_any_split_of_the_stream_gives_the_same_calls(release, size):
    stream = sample_stream(release)
    _, sent = feed(ProtocolDetector(Nowhere), [stream[n : n + size] for n in range(0, len(stream), size)])
    assert b"".join(sent) == sample_replies(release)


def test_a_rank_that_has_stopped_waits_for_one_that_still_sends():
    now = [0.0]
    detector, call = ProtocolDetector(Nowhere, lambda: now[0]), pickled("Torch.exp.0", (X,), {}, X.exp())
    busy, _ = feed(detector, [frame(call, 0, rank=1)])
    stopped, sent = feed(detector, [frame(call, 0), frame(STOP, 1)])
    assert KILL not in b"".join(sent)
    now[0] += STOP_DELAY_SECONDS + 1
    stopped.feed(frame(STOP, 2))
    assert sent[-1].startswith(b"OVER_") and sent[-1].endswith(KILL) and not busy.is_finished


def test_only_1_0_3_may_come_without_a_certificate():
    streams = [*map(sample_stream, RELEASES), (DATA / "v1" / "calls.msprobe").read_bytes()]
    refusals = [
        feed(ProtocolDetector(Nowhere), [stream], RemoteHost("host", is_anonymous=True))[0].refusal
        for stream in streams
    ]
    assert ["certificate" in refusal for refusal in refusals] == [False, True, True]


class Calling:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("plainly", [False, True])
@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda path: Calling(os.mkdir, path), "posix.mkdir"),
        (lambda path: Calling(open, path, "w"), "io.open"),
        (lambda path: Calling(torch.save, 1, path), "torch.serialization.save"),
        (lambda path: collections.deque([path]), "collections.deque"),
    ],
)
def test_any_other_global_is_refused_and_nothing_runs(tmp_path, make, named, plainly):
    data = pickled(
        "Torch.exp.0",
        (Calling(collections.OrderedDict, [("a", make(str(tmp_path / "ran")))]),),
        {},
        X,
        plain_pickle=plainly,
    )
    verdict = check_pickle("Torch.exp.0", data)
    assert verdict.status is Status.SKIP and f"{named}, which is not a tensor or a plain value" in verdict.message
    assert not list(tmp_path.iterdir())


def test_a_named_module_is_not_even_imported(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text("thing = 1")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(FormatError, match=r"theirs\.thing"):
        read_pickle(b"\x80\x02ctheirs\nthing\n.")
    assert "theirs" not in sys.modules


def test_a_storage_cannot_hide_another_pickle(tmp_path):
    hidden = pickle.dumps(Calling(os.mkdir, str(tmp_path / "ran")), 2)
    with pytest.raises(FormatError, match=r"posix\.mkdir"):
        read_pickle(pickle.dumps(Calling(torch.storage._load_from_bytes, hidden)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("plainly", [False, True])
def test_tensors_and_plain_values_come_through(plainly):
    tensors = [X.t()[1:], X.bfloat16(), X > 0, X[0].expand(2, 4), X[:0], X[1, 1], X.cfloat().add(1j).conj()]
    values = {"a": [None, True, -(2**40), 0.5, 1j, "é"], "b": (slice(1, None, 2), ..., torch.float16, torch.Size([2]))}
    body = pickled("Torch.x.0", (*tensors, numpy.float32(1.5)), values, None, plain_pickle=plainly)
    call, thaw = read_pickle(body), TensorBuilder(len(body))
    *got, number = thaw(call.args)
    assert (thaw(call.kwargs), number) == (values, 1.5)
    for each, due in zip(got, tensors, strict=True):
        torch.testing.assert_close(each.tensor(), due, rtol=0, atol=0)


def test_a_small_pickle_cannot_expand_to_a_huge_value():
    verdict = check_pickle("Torch.exp.0", pickled("Torch.exp.0", (torch.ones(()).expand(1 << 40),), {}, X))
    assert verdict.status is Status.SKIP and "the limit for a call of its size" in verdict.message
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(1 << 20))
    with pytest.raises(FormatError, match="compressed"):
        read_pickle(file.getvalue())


def test_a_damaged_pickle_gets_a_verdict_and_never_an_exception():
    whole, draw, messages = pickled("Torch.exp.0", (X,), {}, X.exp(), plain_pickle=True), random.Random(0), set()
    for _ in range(400):
        data = bytearray(whole)
        data[draw.randrange(len(data))] = draw.randrange(256)
        messages.add(check_pickle("Torch.exp.0", bytes(data[: draw.choice([None, draw.randrange(len(data))])])).message)
    assert any("damaged or cut short" in message for message in messages)


def test_keepalive_bytes_add_up_to_whole_answers_and_never_fill_a_clients_queue():
    clock, written = Clock(), []
    nudger = UpstreamKeepalive(clock.callLater, written.append)
    clock.pump([0.5] * 40)
    assert len(written) == 40
    nudger.restart()
    assert b"".join(written) == FILLER * 2
    written.clear()
    clock.pump([0.1] * 10 * IDLE_SECONDS)
    assert clock.getDelayedCalls()
    clock.pump([1] * 1000)
    assert b"".join(written) == FILLER * MAX_FILLERS and not clock.getDelayedCalls()
