"""Reads the data that a page holds, without a browser."""

import base64
import json
import re
import zlib


def page_data(html):
    return json.loads(re.search(r'<script id="source"[^>]*>(.*?)</script>', html)[1])["data"]


def page_tensors(data):
    """Return the tensors of the first step in the data of a `diff --values` page."""
    return [dict(zip(data["tensor_fields"], each, strict=True)) for each in data["value_steps"][0]["tensors"]]


def page_calls(html):
    packed = re.search(r'<script id="calls"[^>]*>(.*?)</script>', html)[1]
    return json.loads(b"[" + zlib.decompress(base64.b64decode(packed)) + b"]")
