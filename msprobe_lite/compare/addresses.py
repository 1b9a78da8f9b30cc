"""Fails a call of a paged operator whose lengths, block table or slots are invalid."""

import contextlib
from dataclasses import replace

from msprobe_lite.operators.registry import lookup
from msprobe_lite.records.call import Call
from msprobe_lite.records.result import OutputResult, Result, RuleName, Status


def check_addresses(call: Call, slices: list[Call]) -> Result | None:
    """Return the error, or None if the addresses are valid. It replaces the verdict on the values.

    The slices are searched too, because a sliced call comes without the values of a very large block table.
    """
    if (paging := lookup(call.op).paging) is None:
        return None
    whole = replace(call, arguments=call.full_arguments or call.arguments)
    for each in (whole, *(slices if call.slices else ())):
        # Arguments of another form than the definition expects are left to the reference, which names them.
        with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):
            if found := paging.bad_address(call.defaults | each.arguments):
                message = f"the caller's `{found.argument}` {found.fault}"
                message += f": {found.detail}" if each is whole else ""
                outputs = (OutputResult(found.argument, Status.ERROR, RuleName.ADDRESSES, message),)
                return Result(call.op, call.origin, Status.ERROR, message, outputs, rerun=call.rerun)
    return None
