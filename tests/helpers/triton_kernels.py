"""Triton kernels for the tests, each with a function that launches it, and ways to make a launch wrong."""

import contextlib
import inspect
import linecache
import textwrap

import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

SHIFT = tl.constexpr(0.5)


@triton.jit
def _squared(values):
    return values * values


@triton.jit
def rms_norm_kernel(x, weight, y, stride, n, eps, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    mask = columns < n
    values = tl.load(x + row * stride + columns, mask=mask, other=0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(_squared(values), axis=0) / n + eps)
    scaled = values * scale * tl.load(weight + columns, mask=mask, other=0.0).to(tl.float32)
    tl.store(y + row * n + columns, scaled.to(y.dtype.element_ty), mask=mask)


def rms_norm(x, weight):
    y = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    rms_norm_kernel[(len(x),)](x, weight, y, x.stride(0), x.shape[1], 1e-6, BLOCK=triton.next_power_of_2(x.shape[1]))
    return y


@triton.jit
def shift_kernel(x, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + offsets, tl.exp(tl.load(x + offsets, mask=offsets < n)) + SHIFT, mask=offsets < n)


def shift_(x):
    shift_kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, x.numel(), BLOCK=64, num_warps=2)
    return x


@triton.jit
def matmul_kernel(a, b, c, m, n, k, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, BLOCK):
        inner = start + tl.arange(0, BLOCK)
        left = tl.load(a + rows[:, None] * k + inner[None, :], (rows[:, None] < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * n + columns[None, :], (inner[:, None] < k) & (columns[None, :] < n), 0.0)
        total += tl.dot(left, right, input_precision="ieee")
    mask = (rows[:, None] < m) & (columns[None, :] < n)
    tl.store(c + rows[:, None] * n + columns[None, :], total.to(c.dtype.element_ty), mask)


def matmul(a, b):
    c = a.new_zeros(len(a), b.shape[1])
    matmul_kernel[triton.cdiv(len(a), 16), triton.cdiv(b.shape[1], 16)](a, b, c, *c.shape, len(b), BLOCK=16)
    return c


@triton.jit
def column_sum_kernel(x, total, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    tl.atomic_add(total + columns, tl.load(x + tl.program_id(0) * n + columns, columns < n), columns < n)


def column_sum(x):
    total = x.new_zeros(x.shape[1])
    column_sum_kernel[(len(x),)](x, total, x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return total


@triton.jit
def cache_write_kernel(rows, slots, cache, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(cache + tl.load(slots + row) * WIDTH + columns, tl.load(rows + row * WIDTH + columns))


def cache_write(rows, slots, cache):
    cache_write_kernel[(len(rows),)](rows, slots, cache, WIDTH=rows.shape[1])
    return cache


@triton.jit
def dropout_kernel(x, y, seed, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + offsets, tl.where(tl.rand(seed, offsets) > 0.5, 2 * tl.load(x + offsets), 0.0))


def dropout(x):
    dropout_kernel[(x.numel() // 32,)](x, y := torch.empty_like(x), 1234, BLOCK=32)
    return y


@triton.jit
def argmax_kernel(x, index, WIDTH: tl.constexpr):
    row = tl.program_id(0)
    tl.store(index + row, tl.argmax(tl.load(x + row * WIDTH + tl.arange(0, WIDTH)), 0))


def argmax(x):
    argmax_kernel[(len(x),)](x, index := x.new_empty(len(x), dtype=torch.int32), WIDTH=x.shape[1])
    return index


def with_source(kernel, old, new):
    """Return a kernel whose source has `new` in place of `old`."""
    source = textwrap.dedent(inspect.getsource(kernel.fn))
    assert old in source
    source = source.replace(old, new)
    filename = f"/changed-kernel/{abs(hash(source))}.py"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {}
    exec(compile(source, filename, "exec"), kernel.fn.__globals__, scope)
    return scope[kernel.fn.__name__]


@contextlib.contextmanager
def miscompiled(kernel, old, new):
    """Have the device run other code for a kernel than its source says, as a wrong compiler does."""
    wrong = with_source(kernel, old, new)
    if isinstance(kernel, interpreter.InterpretedFunction):
        cache, right = type(kernel).rewritten_fn, kernel.rewrite()
        cache[kernel.fn] = wrong.rewrite()
        del cache[wrong.fn]
        try:
            yield
        finally:
            cache[kernel.fn] = right
        return
    kernel.create_binder()  # it sets attributes that a kernel lacks until its first launch
    right = dict(vars(kernel))
    vars(kernel).update({name: value for name, value in vars(wrong).items() if name != "fn"})
    try:
        yield
    finally:
        vars(kernel).update(right)
