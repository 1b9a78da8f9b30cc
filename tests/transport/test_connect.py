"""Tests the parsing of a server's address."""

import pytest

from msprobe_lite.transport.connect import Address
from msprobe_lite.transport.errors import TransportError


@pytest.mark.parametrize(
    ("text", "address"),
    [("gpu:81", ("gpu", 81)), ("gpu", ("gpu", 8000)), ("[::1]:9", ("::1", 9)), ("[::1]", ("::1", 8000))],
)
def test_an_address_is_parsed(text, address):
    assert Address.parse(text) == address


@pytest.mark.parametrize("text", [":80", "gpu:", "gpu:http", "gpu:70000", "https://gpu:80", "::1"])
def test_a_malformed_address_is_refused(text):
    with pytest.raises(TransportError, match="write HOST:PORT"):
        Address.parse(text)
