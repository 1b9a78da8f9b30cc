"""A real server, reached through a proxy of our own that mistreats the frames."""

import contextlib
import socket
import threading

import pytest
import torch
from support import ServerProcess, read_csv

import msprobe_lite as msprobe
from msprobe_lite.transport.frames import HEADER


@pytest.fixture(scope="module")
def plain_server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("plain"), tls=False) as process:
        yield process


class Proxy:
    """`mistreat(frame, sequence, times_seen_before)` returns the bytes to pass on, or None to cut the connection."""

    def __init__(self, port, mistreat):
        self._port, self._mistreat = port, mistreat
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.sequences, self.replies = [], b""
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self.listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                threading.Thread(target=self._forward, args=(client, server), daemon=True).start()
                threading.Thread(target=self._back, args=(client, server), daemon=True).start()

    def _forward(self, client, server):
        with contextlib.suppress(OSError), client.makefile("rb") as stream:
            while header := stream.read(HEADER.size):
                length, sequence, *_ = HEADER.unpack(header)
                data = self._mistreat(header + stream.read(length), sequence, self.sequences.count(sequence))
                self.sequences.append(sequence)
                if data is None:
                    break
                server.sendall(data)
        for end in (client, server):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _back(self, client, server):
        with contextlib.suppress(OSError):
            while data := server.recv(1 << 16):
                self.replies += data
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)


def flip(frame, position):
    damaged = bytearray(frame)
    damaged[position] ^= 1
    return damaged


MISTREATMENTS = {
    "damaged body": lambda frame, sequence, seen: flip(frame, -1) if sequence in (0, 3) and seen < 2 else frame,
    "damaged checksum": lambda frame, sequence, seen: flip(frame, 40) if (sequence, seen) == (3, 0) else frame,
    "damaged sequence": lambda frame, sequence, seen: flip(frame, 14) if (sequence, seen) == (3, 0) else frame,
    "repeated": lambda frame, sequence, seen: frame * 2 if sequence else frame,
    "lost": lambda frame, sequence, seen: b"" if (sequence, seen) == (3, 0) else frame,
    "cut": lambda frame, sequence, seen: None if sequence in (3, 5) and not seen else frame,
}


@pytest.mark.parametrize("how", MISTREATMENTS)
def test_every_call_is_judged_once_and_in_order(plain_server, how):
    proxy = Proxy(plain_server.port, MISTREATMENTS[how])
    x = torch.rand(300)
    with proxy.listener, msprobe.attach(server=proxy.address, sample="all") as session:
        for function in (torch.sin, torch.cos, torch.exp, torch.tanh, torch.sin, torch.sqrt):
            function(x)
    assert session.summary.ok
    names = [row["API Name"] for row in read_csv(session.summary.files[0])]
    assert names == ["Aten.sin.0", "Aten.cos.0", "Aten.exp.0", "Aten.tanh.0", "Aten.sin.1", "Aten.sqrt.0"]
    assert (b"ERROR" in proxy.replies) == (how in ("damaged body", "damaged checksum"))
    assert proxy.sequences.count(3) > 1 or how in ("repeated", "damaged sequence")


def test_bytes_that_are_not_ours_are_refused_and_the_server_goes_on(plain_server):
    with socket.create_connection(("127.0.0.1", plain_server.port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n" * 8)
        assert stranger.makefile("rb").read().startswith(b"DENY_")
    with msprobe.attach(server=plain_server.address) as session:
        torch.ones(3).exp()
    assert session.summary.ok
