"""The quick forms of the server's trials in `benchmarks/`."""

import importlib
import random
import sys

import pytest
from clients import Rank
from support import ROOT, ServerProcess, run

BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return importlib.import_module


def mutants(fuzz, count):
    rng = random.Random(0)

    def garble(data):
        start = rng.randrange(len(data) + 1)
        return data[:start] + rng.randbytes(rng.randrange(3)) + data[start + rng.randrange(3) :]

    seeds = fuzz.seeds()
    for _ in range(count):
        data = rng.choice(seeds)
        for _ in range(rng.randint(1, 2)):
            data = fuzz.mutated(data, rng, garble)
        yield data


def test_the_parsers_refuse_what_they_cannot_read(load):
    fuzz = load("fuzz")
    decoded = sum(fuzz.parse(data) is not None for data in mutants(fuzz, 10_000))
    assert 200 < decoded < 5000


def test_garbage_harms_neither_the_server_nor_another_client(load, tmp_path):
    fuzz = load("fuzz")
    with ServerProcess(tmp_path, tls=False) as server:
        healthy, garbage = Rank(server), fuzz.Garbage(server.port)
        for number, data in enumerate(mutants(fuzz, 600)):
            garbage.send(data)
            if number % 20 == 0:
                healthy.send(1)
        garbage.close()
        healthy.finish()
    assert (server.process.returncode, fuzz.faults_in(server.output.splitlines())) == (0, [])


def test_a_crowd_loses_no_call(load, server):
    assert load("crowd").trial(server, clients=32, count=320)[0] == 0


def test_outages_change_no_row():
    options = ["--faults", 4, "--calls", 40, "--devices", "cpu", "--tls", "--seed", 6]
    done = run(sys.executable, BENCHMARKS / "outages.py", *options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("': 1") == 4, "one fault of each kind"
