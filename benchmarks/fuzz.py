"""Feeds our frame and body parsers inputs that atheris evolves, in a process whose memory is capped.

pip install -e '.[fuzz]'
python benchmarks/fuzz.py --runs 1000000

Every tenth input also goes to a server that this script starts, beside a client whose calls must all be checked.
"""

import argparse
import contextlib
import random
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from functools import partial
from pathlib import Path

import msgspec
import torch
from servers import LOOPBACK, Server

MEMORY_BYTES = 1 << 30
HANG_SECONDS = 10
SHARE_TO_SERVER = 10
ODD_VALUES = (
    *(None, True, False, b"", [], {}, 0.5, float("nan"), float("inf")),
    *(0, 1, 2, 3, -1, 2**20, 2**31, 2**40, 2**62, 2**63, 2**64 - 1, -(2**63)),
    *("", "=1", "\0=1", "\n@1", "../x", "\x1b[2J", "x" * 2100, "bool", "complex128", "backward", "self"),
    *(msgspec.msgpack.Ext(code, data) for code in range(6) for data in (b"", bytes(4), b"\xff" * 16, b"int8")),
)


def imports():
    if "--corpus" not in sys.argv:
        return contextlib.nullcontext()
    import atheris

    return atheris.instrument_imports(include=["msprobe_lite"], enable_loader_override=False)


with imports():
    from msprobe_lite.config.options import AttachOptions
    from msprobe_lite.dispatch.segments import Ticket
    from msprobe_lite.records.body import PREFIX, FormatError, padding
    from msprobe_lite.records.bounds import clipped
    from msprobe_lite.records.call import Call, DeviceName, Piece, Snapshot, Whole, leaves
    from msprobe_lite.records.call_codec import decode_call, encode_call
    from msprobe_lite.records.messages import Goodbye, Hello, News, decode_message, encode_message
    from msprobe_lite.records.origin import Origin, Rerun
    from msprobe_lite.records.result import OutputResult, Result, StandardResult, Status
    from msprobe_lite.records.summary import Summary, Tally
    from msprobe_lite.report.csv_files import details_rows, result_row
    from msprobe_lite.service.arrivals import read_arrival, read_hello
    from msprobe_lite.service.judging import cap_memory
    from msprobe_lite.session.outlets import LiveOutlet
    from msprobe_lite.transport.errors import Damaged
    from msprobe_lite.transport.frames import Label, ReplyDecoder, Word, encode_note, encode_reply, frame_header
    from msprobe_lite.transport.inbound import Inbound


def snapshot(tensor):
    return Snapshot(tensor, tuple(tensor.shape), tensor.stride())


def healthy_call():
    values = torch.arange(6.0).view(2, 3)
    return Call("aten.neg.default", arguments={"self": snapshot(values)}, result=snapshot(-values))


def framed(body, sequence=1):
    return frame_header(Label(sequence), [body]) + body


def seeds():
    """One of each thing that the parsers read."""
    plain, index = healthy_call(), snapshot(torch.tensor([0, 4]))
    wrong = OutputResult("output 0", Status.ERROR, "bound", "off", "float32", (2,), 1, 0.5, 2.0)
    judged = OutputResult("output 1", Status.PASS, "exact", standard=StandardResult("ulp", True, {"rmse": 1.0}, {}))
    piece = Piece(plain.arguments, plain.result, {}, {"row": index}, {"self": Whole("self", (5, 3), (("row", 1),))})
    constants = {"size": [2, 3], "fill_value": 1j, "dtype": torch.complex64, "device": DeviceName("npu")}
    calls = [
        plain,
        Call("aten.full.default", arguments=constants, result=Snapshot(torch.full((1, 1), 1j), (2, 3), (0, 0))),
        Call(plain.op, pieces=(piece,), trampled={"self": 1}, rerun=Rerun(1, 0.5)),
        Call(plain.op, verdict=Result(plain.op, Origin(), Status.ERROR, "=1", (wrong, judged))),
    ]
    tally = Tally(sent=3, passed_over={"views": 2}, unseen=("compiled code",))
    messages = [Hello("client", "job", "run"), tally, Goodbye(tally), News(Summary(tally=tally), suspects={1: "x"})]
    bodies = [b"".join(encode_call(call, 1)) for call in calls] + [encode_message(each, 1) for each in messages]
    replies = encode_reply(Word.OK, Label(1)) + encode_note(Word.NOTE, bodies[-1]) + encode_note(Word.WAIT, b"")
    return [*bodies, framed(bodies[4], 0) + framed(bodies[0]), replies]


def mutated(data, rng, garble):
    """Mostly the header alone, with its length and the tensors behind it set right; and mostly one value in that."""
    if rng.random() < 0.2 or len(data) < PREFIX.size or not data.startswith(b"MSPL"):
        return garble(data)
    *start, length = PREFIX.unpack_from(data)
    end = PREFIX.size + length
    header, tensors = data[PREFIX.size : end], data[end + padding(end) :]
    try:
        edited = msgspec.msgpack.encode(reshaped(msgspec.msgpack.decode(header), rng))
    except (ValueError, TypeError, OverflowError, RecursionError):
        edited = None
    header = edited if edited and rng.random() < 0.7 else garble(header)
    head = PREFIX.pack(*start, len(header)) + header
    return head + bytes(padding(len(head)) if tensors else 0) + tensors


def reshaped(value, rng):
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = reshaped(value[key], rng)
        return value
    alike = [odd for odd in ODD_VALUES if type(odd) is type(value)]
    others = [*ODD_VALUES, [value], [[[[value]]]], [value] * 9, {"x": value}, {1: value}]
    return rng.choice(alike if alike and rng.random() < 0.7 else others)


class Bodies(list):
    """Keeps what an `Inbound` accepts."""

    def begin(self, length, checksum):
        self._pieces = []

    def write(self, piece):
        self._pieces.append(bytes(piece))

    def accept(self):
        self.append(b"".join(self._pieces))

    def flush(self):
        pass

    discard = flush


def received(*chunks):
    bodies, replies = Bodies(), bytearray()
    inbound = Inbound(lambda send_note: bodies, replies.extend)
    for chunk in chunks:
        inbound.feed(chunk)
    return bodies, replies


def parse(data):
    """As a stream of frames, as one of replies, and as a body. Returns the call, if it is one."""
    cut = data[-1] % len(data) if data else 0
    assert received(data) == received(data[:cut], data[cut:])
    with contextlib.suppress(Damaged):
        list(ReplyDecoder().feed(data))
    for read in (
        read_hello,
        decode_message,
        partial(read_arrival, Ticket("", 0, len(data)), read_more=lambda *_: data),
    ):
        with contextlib.suppress(FormatError):
            read(data)
    try:
        call = decode_call(bytearray(data))
    except FormatError:
        return None
    for _, value in leaves([call.arguments, call.result, call.changed]):
        assert not isinstance(value, Snapshot) or (value.nbytes <= len(data) and value.tensor().shape == value.shape)
    if verdict := clipped(call.verdict):
        cells = [cell for row in (result_row("x", verdict), *details_rows("x", verdict)) for cell in row]
        assert not any(cell.lstrip().startswith(("=", "+", "@")) for cell in cells)
    return call


class Garbage:
    """A client that gives each input a good MD5 and the next sequence number, so that it gets as far as it can."""

    def __init__(self, port):
        self._port, self._socket, self._sequence, self._job = port, None, 0, uuid.uuid4().hex

    def send(self, data):
        if self._socket is None:
            self._socket = socket.create_connection((LOOPBACK, self._port))
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._replies = ReplyDecoder()
            assert self._is_taken(encode_message(Hello(self._job, self._job, resume_from=self._sequence + 1)))
        body = bytearray(data)
        if len(body) >= PREFIX.size:
            magic, version, kind, _, length = PREFIX.unpack_from(body)
            PREFIX.pack_into(body, 0, magic, version, kind, self._sequence + 1, length)
        if self._is_taken(body):
            self._sequence += 1
        else:
            self.close()

    def close(self):
        if self._socket:
            self._socket.close()
            self._socket = None

    def _is_taken(self, body):
        self._socket.sendall(framed(body))
        while data := self._socket.recv(1 << 16):
            if words := {event.word for event in self._replies.feed(data)} & {Word.OK, Word.DENY}:
                return Word.DENY not in words
        raise AssertionError("the server hung up without a reason")


def faults_in(log):
    return [
        line for line in log if any(words in line for words in ("is lost", "cannot keep", "cannot take", "Traceback"))
    ]


def fuzz(options):
    import atheris

    garbage, count = Garbage(options.port), 0

    def one_input(data):
        nonlocal count
        count += 1
        parse(data)
        if count % SHARE_TO_SERVER == 0:
            garbage.send(data)

    def mutate(data, most, seed):
        return mutated(data, random.Random(seed), lambda part: atheris.Mutate(part, most // 2))[:most]

    flags = [f"-runs={options.runs}", f"-seed={options.seed}", f"-timeout={HANG_SECONDS}", "-max_len=4096"]
    atheris.Setup([sys.argv[0], *flags, options.corpus], one_input, custom_mutator=mutate)
    cap_memory(MEMORY_BYTES)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--corpus", help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.corpus:
        fuzz(options)
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder, "out"), "cpu") as server:
        (corpus := Path(folder, "corpus")).mkdir()
        for number, seed in enumerate(seeds()):
            (corpus / str(number)).write_bytes(seed)
        outlet = LiveOutlet(AttachOptions(server=server.address), Hello(uuid.uuid4().hex, "healthy"), announces=False)
        command = [sys.executable, *sys.argv, "--corpus", corpus, "--port", str(server.port)]
        call, sent, longest = healthy_call(), 0, 0.0
        with subprocess.Popen(command) as fuzzer:
            while fuzzer.poll() is None:
                outlet.send(partial(encode_call, call), 0, 0)
                outlet.tell(Tally(sent=(sent := sent + 1)))
                started = time.monotonic()
                while outlet.summary.checked < sent and time.monotonic() < started + 60:
                    time.sleep(0.01)
                longest = max(longest, time.monotonic() - started)
                time.sleep(0.2)
        summary = outlet.finish(Tally(sent=sent))
        troubles = faults_in(server.lines)
        print(*troubles[:20], sep="", end="")
        print(f"the fuzzer's exit status is {fuzzer.returncode}; the server logged {len(troubles)} faults of its own")
        print(f"its memory is {server.process.memory_info().rss >> 20} MiB")
        print(f"the healthy client: {summary.checked:,} of {sent:,} checked, each within {longest:.2f} s")
    sys.exit(bool(fuzzer.returncode or troubles or not summary.ok))


if __name__ == "__main__":
    main()
