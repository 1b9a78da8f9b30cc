"""Tests the client against a real server, through a proxy that corrupts, repeats and drops frames."""

import contextlib
import socket
import threading
from types import SimpleNamespace

import pytest
import torch
from helpers.clients import FakeRank
from helpers.files import read_csv
from helpers.processes import ServerProcess, wait_until

import msprobe_lite as msprobe
from msprobe_lite.transport import client as client_module
from msprobe_lite.transport.frames import HEADER, FrameId, ReplyCode, encode_reply

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def plain_server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("plain"), tls=False) as process:
        yield process


class Proxy:
    """Passes on what `fault(frame, sequence, times_seen_before)` returns. None cuts the connection."""

    def __init__(self, port, fault):
        self._port, self._fault = port, fault
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.sequences, self.replies, self.connections = [], b"", 0
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self.listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                self.connections += 1
                threading.Thread(target=self._forward_frames, args=(client, server), daemon=True).start()
                threading.Thread(target=self._forward_replies, args=(client, server), daemon=True).start()

    def _forward_frames(self, client, server):
        with contextlib.suppress(OSError), client.makefile("rb") as stream:
            while header := stream.read(HEADER.size):
                length, sequence, *_ = HEADER.unpack(header)
                data = self._fault(header + stream.read(length), sequence, self.sequences.count(sequence))
                self.sequences.append(sequence)
                if data is None:
                    break
                server.sendall(data)
        for end in (client, server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _forward_replies(self, client, server):
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 16):
                self.replies += data
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)


def flip_bit(frame, position):
    changed = bytearray(frame)
    changed[position] ^= 1
    return changed


FAULTS = {
    "corrupted body": lambda frame, sequence, seen: flip_bit(frame, -1) if sequence in (0, 3) and seen < 2 else frame,
    "corrupted checksum": lambda frame, sequence, seen: flip_bit(frame, 40) if (sequence, seen) == (3, 0) else frame,
    "corrupted sequence": lambda frame, sequence, seen: flip_bit(frame, 14) if (sequence, seen) == (3, 0) else frame,
    "repeated": lambda frame, sequence, seen: frame * 2 if sequence else frame,
    "lost": lambda frame, sequence, seen: b"" if (sequence, seen) == (3, 0) else frame,
    "cut": lambda frame, sequence, seen: None if sequence in (3, 5) and not seen else frame,
}


@pytest.mark.parametrize("how", FAULTS)
def test_every_call_is_checked_once_and_in_order(plain_server, how):
    proxy = Proxy(plain_server.port, FAULTS[how])
    x = torch.rand(300)
    with proxy.listener, msprobe.attach(server=proxy.address, sample="all") as session:
        for function in (torch.sin, torch.cos, torch.exp, torch.tanh, torch.sin, torch.sqrt):
            function(x)
    assert session.summary.ok
    names = [row["API Name"] for row in read_csv(session.summary.files[0])]
    assert names == ["Aten.sin.0", "Aten.cos.0", "Aten.exp.0", "Aten.tanh.0", "Aten.sin.1", "Aten.sqrt.0"]
    assert (b"ERROR" in proxy.replies) == (how in ("corrupted body", "corrupted checksum"))
    assert proxy.sequences.count(3) > 1 or how in ("repeated", "corrupted sequence")


def test_an_idle_client_repeats_its_hello_on_the_same_connection(plain_server, monkeypatch):
    monkeypatch.setattr(client_module, "HEARTBEAT_SECONDS", 0.02)
    proxy = Proxy(plain_server.port, lambda frame, sequence, seen: frame)
    with proxy.listener:
        rank = FakeRank(SimpleNamespace(address=proxy.address, certs=None), job="idle")
        for hellos in (4, 7):
            wait_until(lambda hellos=hellos: proxy.replies.count(encode_reply(ReplyCode.OK, FrameId(0))) >= hellos)
            rank.send(2)
        rank.finish()
    assert proxy.connections == 1


def test_another_protocol_is_refused_and_the_server_goes_on(plain_server):
    with socket.create_connection(("127.0.0.1", plain_server.port)) as browser:
        browser.sendall(b"GET / HTTP/1.1\r\n" * 8)
        assert browser.makefile("rb").read().startswith(b"DENY_")
    with msprobe.attach(server=plain_server.address) as session:
        torch.ones(3).exp()
    assert session.summary.ok
