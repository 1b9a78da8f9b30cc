"""Tests that recordings are found and read back."""

import pytest

from msprobe_lite.records.codec.control import Hello, encode_message
from msprobe_lite.transport.errors import TransportError
from msprobe_lite.transport.frames import FrameId
from msprobe_lite.transport.recording import Recording, find_recordings, read_bodies

HELLO = encode_message(Hello("client", "job"))


@pytest.fixture
def path(tmp_path):
    (tmp_path / "rank0").mkdir()
    recording = Recording(tmp_path / "rank0" / "calls.msprobe", HELLO)
    recording.send(FrameId(1), [b"fir", b"st"])
    recording.send(FrameId(2), [b"second"])
    recording.close()
    return recording.path


def test_a_recording_is_found_below_a_folder_and_read_back(path, tmp_path):
    assert find_recordings(tmp_path) == find_recordings(path) == [path]
    assert list(read_bodies(path)) == [HELLO, b"first", b"second"]


def test_a_truncated_recording_gives_its_complete_frames(path):
    path.write_bytes(path.read_bytes()[:-1])
    assert list(read_bodies(path)) == [HELLO, b"first"]


def test_a_corrupted_frame_is_an_error(path):
    path.write_bytes(path.read_bytes().replace(b"first", b"fir5t"))
    with pytest.raises(TransportError, match="fails its MD5; copy it again"):
        list(read_bodies(path))


def test_a_path_without_recordings_is_explained(tmp_path):
    assert find_recordings(tmp_path, allow_empty=True) == []
    with pytest.raises(TransportError, match=r"holds no \*\.msprobe file"):
        find_recordings(tmp_path)
    with pytest.raises(TransportError, match="cannot read"):
        find_recordings(tmp_path / "missing")
    (tmp_path / "notes.msprobe").write_text("text " * 50)
    with pytest.raises(TransportError, match="is not a recording"):
        find_recordings(tmp_path)
