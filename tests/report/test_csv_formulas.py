"""A spreadsheet never reads a client's text as a formula."""

import pytest

from msprobe_lite.records.metadata import Origin
from msprobe_lite.records.result import OutputResult, Result, StandardResult, Status
from msprobe_lite.report.csv.rows import details_rows, result_row


@pytest.mark.parametrize("text", ["=1+1", "\0=1+1", "\n@x", " -1", "\t+1"])
def test_no_text_in_a_verdict_from_a_client_becomes_a_formula(text):
    output = OutputResult(text, Status.ERROR, text, text, text, standard=StandardResult(text, True, {}, {}))
    result = Result(text, Origin(module=text, source=text), Status.ERROR, text, (output,))
    cells = [cell for row in (result_row(text, result), *details_rows(text, result)) for cell in row]
    assert {cell[0] for cell in cells if text[-2:] in cell} == {"'"}
