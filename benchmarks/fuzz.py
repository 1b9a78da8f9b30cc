"""Fuzzes the frame and body parsers with atheris, in a process whose memory is capped.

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
SERVER_EVERY = 10
ODD_VALUES = (
    *(None, True, False, b"", [], {}, 0.5, float("nan"), float("inf")),
    *(0, 1, 2, 3, -1, 2**20, 2**31, 2**40, 2**62, 2**63, 2**64 - 1, -(2**63)),
    *("", "=1", "\0=1", "\n@1", "../x", "\x1b[2J", "x" * 2100, "bool", "complex128", "backward", "self"),
    *(msgspec.msgpack.Ext(code, data) for code in range(6) for data in (b"", bytes(4), b"\xff" * 16, b"int8")),
)


def instrumented_imports():
    """Return a context in which atheris instruments our modules, in the process that runs atheris."""
    if "--corpus" not in sys.argv:
        return contextlib.nullcontext()
    import atheris

    return atheris.instrument_imports(include=["msprobe_lite"], enable_loader_override=False)


with instrumented_imports():
    from msprobe_lite.client.server_connection import ServerConnection, Timeouts
    from msprobe_lite.config.options import AttachOptions
    from msprobe_lite.dispatch.spool.segment import SpoolEntry
    from msprobe_lite.errors import FormatError
    from msprobe_lite.records.call import Call, CallSlice, DeviceName, FullTensor, TensorSnapshot
    from msprobe_lite.records.codec.call import decode_call, encode_call
    from msprobe_lite.records.codec.control import Goodbye, Hello, StatusUpdate, decode_message, encode_message
    from msprobe_lite.records.codec.envelope import PREFIX, alignment_padding
    from msprobe_lite.records.codec.limits import truncate_strings
    from msprobe_lite.records.metadata import Origin, RerunResult
    from msprobe_lite.records.result import OutputResult, Result, StandardResult, Status
    from msprobe_lite.records.summary import Summary
    from msprobe_lite.records.tally import Tally
    from msprobe_lite.records.tree import leaves
    from msprobe_lite.report.csv.rows import details_rows, result_row
    from msprobe_lite.service.headers import read_hello, read_spooled_message
    from msprobe_lite.transport.errors import StreamCorrupted
    from msprobe_lite.transport.frames import (
        FrameId,
        ReplyCode,
        ReplyDecoder,
        encode_reply,
        encode_server_message,
        frame_header,
    )
    from msprobe_lite.transport.server.stream import FrameStream
    from msprobe_lite.util.memory import cap_memory


def snapshot(tensor):
    return TensorSnapshot(tensor, tuple(tensor.shape), tensor.stride())


def correct_call():
    values = torch.arange(6.0).view(2, 3)
    return Call("aten.neg.default", arguments={"self": snapshot(values)}, result=snapshot(-values))


def framed(body, sequence=1):
    return frame_header(FrameId(sequence), [body]) + body


def seeds():
    """Return a valid example of each thing that the parsers read."""
    plain, index = correct_call(), snapshot(torch.tensor([0, 4]))
    wrong = OutputResult("output 0", Status.ERROR, "bound", "off", "float32", (2,), 1, 0.5, 2.0)
    passing = OutputResult("output 1", Status.PASS, "exact", standard=StandardResult("ulp", True, {"rmse": 1.0}, {}))
    call_slice = CallSlice(
        plain.arguments, plain.result, {}, {"row": index}, {"self": FullTensor("self", (5, 3), (("row", 1),))}
    )
    constants = {"size": [2, 3], "fill_value": 1j, "dtype": torch.complex64, "device": DeviceName("npu")}
    calls = [
        plain,
        Call("aten.full.default", arguments=constants, result=TensorSnapshot(torch.full((1, 1), 1j), (2, 3), (0, 0))),
        Call(plain.op, slices=(call_slice,), out_of_bounds_writes={"self": 1}, rerun=RerunResult(1, 0.5)),
        Call(plain.op, verdict=Result(plain.op, Origin(), Status.ERROR, "=1", (wrong, passing))),
    ]
    tally = Tally(sent=3, passed_over={"views": 2}, unseen=("compiled code",))
    messages = [
        Hello("client", "job", "run"),
        tally,
        Goodbye(tally),
        StatusUpdate(Summary(tally=tally), suspects={1: "x"}),
    ]
    bodies = [b"".join(encode_call(call, 1)) for call in calls] + [encode_message(each, 1) for each in messages]
    replies = (
        encode_reply(ReplyCode.OK, FrameId(1))
        + encode_server_message(ReplyCode.MESSAGE, bodies[-1])
        + encode_server_message(ReplyCode.WAIT, b"")
    )
    return [*bodies, framed(bodies[4], 0) + framed(bodies[0]), replies]


def mutated(data, rng, garble):
    """Return a changed input. Usually one value in a body's header changes, and its length and padding stay valid."""
    if rng.random() < 0.2 or len(data) < PREFIX.size or not data.startswith(b"MSPL"):
        return garble(data)
    *start, length = PREFIX.unpack_from(data)
    end = PREFIX.size + length
    header, tensors = data[PREFIX.size : end], data[end + alignment_padding(end) :]
    try:
        edited = msgspec.msgpack.encode(with_odd_value(msgspec.msgpack.decode(header), rng))
    except (ValueError, TypeError, OverflowError, RecursionError):
        edited = None
    header = edited if edited and rng.random() < 0.7 else garble(header)
    head = PREFIX.pack(*start, len(header)) + header
    return head + bytes(alignment_padding(len(head)) if tensors else 0) + tensors


def with_odd_value(value, rng):
    """Replace one random value in a decoded header with an odd one."""
    if isinstance(value, dict | list) and value and rng.random() < 0.9:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = with_odd_value(value[key], rng)
        return value
    alike = [odd for odd in ODD_VALUES if type(odd) is type(value)]
    others = [*ODD_VALUES, [value], [[[[value]]]], [value] * 9, {"x": value}, {1: value}]
    return rng.choice(alike if alike and rng.random() < 0.7 else others)


class Bodies(list):
    """Keeps the bodies that a `FrameStream` accepts."""

    def begin(self, length, checksum):
        self._chunks = []

    def write(self, chunk):
        self._chunks.append(bytes(chunk))

    def accept(self):
        self.append(b"".join(self._chunks))

    def flush(self):
        pass

    discard = flush


def received(*chunks):
    bodies, replies = Bodies(), bytearray()
    stream = FrameStream(lambda send_message: bodies, replies.extend)
    for chunk in chunks:
        stream.feed(chunk)
    return bodies, replies


def parse(data):
    """Read an input as frames, as replies and as a body. Return the call, if it is a valid one."""
    split = data[-1] % len(data) if data else 0
    assert received(data) == received(data[:split], data[split:])
    with contextlib.suppress(StreamCorrupted):
        list(ReplyDecoder().feed(data))
    for read in (
        read_hello,
        decode_message,
        partial(read_spooled_message, SpoolEntry("", 0, len(data)), read_more=lambda *_: data),
    ):
        with contextlib.suppress(FormatError):
            read(data)
    try:
        call = decode_call(bytearray(data))
    except FormatError:
        return None
    for _, value in leaves([call.arguments, call.result, call.mutated]):
        assert not isinstance(value, TensorSnapshot) or (
            value.nbytes <= len(data) and value.tensor().shape == value.shape
        )
    if verdict := truncate_strings(call.verdict):
        cells = [cell for row in (result_row("x", verdict), *details_rows("x", verdict)) for cell in row]
        assert not any(cell.lstrip().startswith(("=", "+", "@")) for cell in cells)
    return call


class FuzzClient:
    """A client that gives each input a good MD5 and the next sequence number, so that it gets as far as it can."""

    def __init__(self, port):
        self._port, self._socket, self._sequence, self._job = port, None, 0, uuid.uuid4().hex

    def send(self, data):
        if self._socket is None:
            self._socket = socket.create_connection((LOOPBACK, self._port))
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._replies = ReplyDecoder()
            assert self._is_accepted(encode_message(Hello(self._job, self._job, resume_from=self._sequence + 1)))
        body = bytearray(data)
        if len(body) >= PREFIX.size:
            magic, version, kind, _, length = PREFIX.unpack_from(body)
            PREFIX.pack_into(body, 0, magic, version, kind, self._sequence + 1, length)
        if self._is_accepted(body):
            self._sequence += 1
        else:
            self._socket.close()
            self._socket = None

    def _is_accepted(self, body):
        self._socket.sendall(framed(body))
        while data := self._socket.recv(1 << 16):
            if codes := {event.code for event in self._replies.feed(data)} & {ReplyCode.OK, ReplyCode.DENY}:
                return ReplyCode.DENY not in codes
        raise AssertionError("the server hung up without a reason")


def faults_in(log):
    """Return the lines of a server's log that show a bug, as opposed to a refusal."""
    signs = ("is lost", "cannot keep", "cannot process", "Traceback")
    return [line for line in log if any(sign in line for sign in signs)]


class Target:
    """Gives each input to the parsers, and some to the server."""

    def __init__(self, port):
        self._client, self.inputs, self.calls = FuzzClient(port), 0, 0

    def feed(self, data):
        self.inputs += 1
        self.calls += parse(data) is not None
        if self.inputs % SERVER_EVERY == 0:
            self._client.send(data)


def fuzz_with_atheris(options):
    """Let atheris evolve the inputs by their coverage. It ends the process."""
    import atheris

    def mutate(data, max_size, seed):
        return mutated(data, random.Random(seed), lambda part: atheris.Mutate(part, max_size // 2))[:max_size]

    flags = [f"-runs={options.runs}", f"-seed={options.seed}", f"-timeout={HANG_SECONDS}", "-max_len=4096"]
    atheris.Setup([sys.argv[0], *flags, options.corpus], Target(options.port).feed, custom_mutator=mutate)
    cap_memory(MEMORY_BYTES)
    atheris.Fuzz()


def fuzz_at_random(options):
    """Mutate the seeds once or twice each time, without feedback."""
    rng, target, inputs = random.Random(options.seed), Target(options.port), seeds()

    def garble(data):
        start = rng.randrange(len(data) + 1)
        return data[:start] + rng.randbytes(rng.randrange(3)) + data[start + rng.randrange(3) :]

    cap_memory(MEMORY_BYTES)
    for _ in range(options.runs):
        data = rng.choice(inputs)
        for _ in range(rng.randint(1, 2)):
            data = mutated(data, rng, garble)
        target.feed(data)
    print(f"{target.calls} of {target.inputs} inputs were valid calls")


def send_calls_until_exit(server, fuzzer):
    """Act as a correct client while the fuzzer runs. Return its summary, and its longest wait for a verdict."""
    options, hello = AttachOptions(server=server.address), Hello(uuid.uuid4().hex, "correct")
    connection, longest = ServerConnection(options, hello, timeouts=Timeouts(stalled=60)), 0.0
    while fuzzer.poll() is None:
        started = time.monotonic()
        connection.send_call(correct_call())
        connection.wait_for_verdicts(Tally(sent=connection.sent))
        longest = max(longest, time.monotonic() - started)
        time.sleep(0.2)
    return connection.finish(Tally(sent=connection.sent)), longest


def supervise(options):
    """Start a server and the fuzzing process, and report on both. Return whether anything went wrong."""
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder, "out"), "cpu") as server:
        command = [sys.executable, *sys.argv, "--port", str(server.port)]
        if not options.random:
            (corpus := Path(folder, "corpus")).mkdir()
            for number, seed in enumerate(seeds()):
                (corpus / str(number)).write_bytes(seed)
            command += ["--corpus", corpus]
        with subprocess.Popen(command) as fuzzer:
            summary, longest = send_calls_until_exit(server, fuzzer)
        memory = server.process.memory_info().rss >> 20
        server.process.terminate()
        status, faults = server.process.wait(), faults_in(server.lines)
    print(*faults[:20], sep="", end="")
    print(f"the fuzzer's exit status is {fuzzer.returncode}")
    print(f"the server logged {len(faults)} faults of its own, used {memory} MiB, and stopped with status {status}")
    print(f"the correct client: {summary.checked:,} of {summary.tally.sent:,} checked, each within {longest:.2f} s")
    return bool(fuzzer.returncode or status or faults or not summary.ok)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--random", action="store_true", help="mutate at random, which needs no atheris")
    # These two are given to the fuzzing process.
    parser.add_argument("--corpus", help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.port:
        sys.exit(supervise(options))
    (fuzz_at_random if options.random else fuzz_with_atheris)(options)


if __name__ == "__main__":
    main()
