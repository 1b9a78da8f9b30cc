"""Random calls for each slicing rule. A family yields them with the outputs that its cuts must give between them."""

import math
import random
from itertools import accumulate

import torch
from pieces import by_name, computed, operator

FAMILIES = {}


def family(function):
    FAMILIES[function.__name__] = function
    return function


def call(name, *args, gives="0", **kwargs):
    """In `gives`, a digit is an output and a word is a written argument; with `?`, one that may stay as it was.

    In a call on lists, `n` is the position.
    """
    op = operator(name)
    return op, by_name(op, args, kwargs), {f"output {word}" if word.isdigit() else word for word in gives.split()}


def run(name, *args, **kwargs):
    return computed(*call(name, *args, **kwargs)[:2])


def sizes(count, low=2, high=5):
    return [random.randint(low, high) for _ in range(count)]


def t(*shape):
    """With its axes in any order in memory."""
    order = random.sample(range(len(shape)), len(shape))
    values = torch.randn([shape[axis] for axis in order], dtype=torch.float64)
    return values.permute([order.index(axis) for axis in range(len(shape))])


def dense(*shape):
    return t(*shape).contiguous()


def broadcast(*shape):
    """Some axes are left out, have length 1, or are expanded."""
    shape = shape[random.randrange(len(shape)) :]
    values = t(*(random.choice([1, size]) for size in shape))
    return values.expand(shape) if coin() else values


def coin():
    return random.random() < 0.5


def maybe(value):
    return value if coin() else None


def digits(flags):
    return " ".join(str(number) for number, flag in enumerate(flags) if flag)


def some_of(count):
    flags = [coin() for _ in range(count)]
    flags[random.randrange(count)] = True
    return flags


@family
def pointwise():
    shape = sizes(random.randint(1, 4))
    x = t(*shape)
    yield call("add.Tensor", broadcast(*shape), t(*shape), alpha=3)
    yield call("mul_.Tensor", x, x.view_as(x), gives="0 self other")
    yield call("addcmul.out", t(*shape), broadcast(*shape), t(), out=random.choice([t(*shape), t(0)]), gives="0 out")
    yield call("where.self", broadcast(*shape) > 0, t(*shape), broadcast(*shape))
    yield call("frexp.Tensor", x, gives="0 1")
    yield call("copy_", t(*shape), broadcast(*shape), gives="0 self")
    yield call("_to_copy", x, dtype=torch.float32)
    yield call("clone", t(1).expand(shape))
    yield call("fill_.Scalar", t(*shape), 2.5, gives="0 self")
    yield call("ones_like", x)
    yield call("full", shape, 1.5)
    yield call("new_zeros", t(3, 3), shape)
    yield call("npu.npu_gelu_backward", t(*shape), x)
    yield call("npu._npu_dtype_cast", x, torch.float32)
    state = [t(*shape), t(*shape), t(*shape).abs()]
    adam = (0.9, 0.99, 0.1, 0.01, 0.9, 0.99, 1e-8, x, t(*shape).abs(), True, False)
    written = "0 1 2 out[0] out[1] out[2]"
    yield call("npu.npu_apply_adam_w.out", *adam, out=state, gives=written + " max_grad_norm?")
    yield call("npu.npu_apply_adam.out", 0.9, 0.99, 0.1, 0.9, 0.99, 1e-8, x, None, True, out=state, gives=written)


@family
def lists():
    shapes = [sizes(random.randint(1, 3)) for _ in range(3)]

    def each():
        return [t(*shape).abs() for shape in shapes]

    steps = [torch.tensor(float(step)) for step in sizes(3)]
    adam = {"lr": 0.1, "beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1, "eps": 1e-8, "amsgrad": False}
    yield call("_foreach_addcdiv_.ScalarList", each(), each(), each(), [0.5, 2.0, 3.0], gives="self[n]")
    yield call("_foreach_addcmul_.Tensor", each(), each(), each(), torch.tensor([0.5, 2, 3]), gives="self[n]")
    yield call("_foreach_mul_.Tensor", each(), t(), gives="self[n]")
    yield call("_foreach_lerp_.Scalar", each(), each(), 0.1, gives="self[n]")
    yield call("_foreach_copy_", each(), each(), gives="self[n]")
    yield call("_foreach_sqrt", each(), gives="n")
    yield call("_foreach_pow.ScalarAndTensor", 2.0, each(), gives="n")
    yield call("_foreach_norm.Scalar", each(), 2, gives="n")
    state = "self[n] exp_avgs[n] exp_avg_sqs[n]"
    yield call("_fused_adamw_", each(), each(), each(), each(), [], steps, **adam, maximize=coin(), gives=state)
    grads = each()
    random.choice(grads)[(0,)] = math.inf
    unscale = (grads, torch.zeros(1), torch.tensor([random.choice([0.5, 2.0])]))
    yield call("_amp_foreach_non_finite_check_and_unscale_", *unscale, gives="self[n]? found_inf?")


@family
def products():
    a, b, m, k, n = sizes(5)
    yield call("mm", t(m, k), t(k, n))
    yield call("mm.out", t(m, k), t(k, n), out=t(0), gives="0 out")
    yield call("mm", square := t(m, m), square)
    yield call("addmm", broadcast(m, n), t(m, k), t(k, n), beta=2, alpha=3)
    yield call("baddbmm_", t(b, m, n), t(b, m, k), t(b, k, n), gives="0 self")
    yield call("addbmm", broadcast(m, n), t(b, m, k), t(b, k, n))
    yield call("addmv", t(m), t(m, k), t(k))
    yield call("matmul", t(a, 1, m, k), t(b, k, n))
    yield call("matmul", t(k), t(b, k, n))
    yield call("linear", t(*sizes(random.randint(0, 3)), k), t(n, k), maybe(t(n)))
    yield call("npu.npu_linear", t(m, k), t(n, k), t(n))
    yield call("npu.npu_linear_backward", t(m, n), t(m, k), t(n, k), gives="0 1")
    yield call("matmul_backward", t(a, b, m, n), t(a, b, m, k), t(k, n), [True, True], gives="0 1")
    yield call("matmul_backward", t(1, m, n), t(1, m, k), t(k, n), [True, True], gives="0 1")
    yield call("matmul_backward", t(b, m, n), t(b, m, k), t(1, k, n), [True, True], gives="0 1")
    yield call("matmul_backward", t(b, m, n), t(m, k), t(b, k, n), [True, True], gives="0 1")
    yield call("matmul_backward", t(b, m, n), t(b, m, k), t(b, k, n), [False, True], gives="1")
    yield call("_scaled_mm", t(m, k), t(k, n), random.choice([t(), t(m, 1)]), t(1, n), maybe(t(n)))
    left, right = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((b, m, k), (k, n)))
    scales = {"pertoken_scale": maybe(t(m)), "bias": maybe(t(b, 1, n)), "output_dtype": 15}
    yield call("npu.npu_quant_matmul", left, right, t(random.choice([1, n])), **scales)
    ends = torch.tensor([1, 4, 6], dtype=torch.int32)
    yield call("_grouped_mm", t(6, k), t(3, k, n), ends)
    yield call("_grouped_mm", t(m, 6), t(6, n), ends)
    yield call("_grouped_mm", t(3, m, k), t(k, 6), ends)
    grouping = {"group_list": ends, "split_item": 2}
    yield call("npu.npu_grouped_matmul", [t(6, k)], [t(3, k, n)], bias=[t(3, n)], group_type=0, **grouping)
    yield call("npu.npu_grouped_matmul", [t(m, 6)], [t(6, n)], group_type=2, **grouping)


@family
def convolutions():
    rank, groups, transposed = random.randint(1, 3), random.choice([1, 1, 3]), coin()
    images, source, target = sizes(3, 1 if groups > 1 else 2, 3)
    x = t(images, groups * source, *sizes(rank, 4, 6))
    weight = t(*((groups * source, target) if transposed else (groups * target, source)), *sizes(rank, 1, 3))
    geometry = (sizes(rank, 1, 2), sizes(rank, 0, 1), [1] * rank, transposed, [0] * rank, groups)
    yield call("convolution", x, weight, maybe(t(groups * target)), *geometry)
    grad, wanted = t(*run("convolution", x, weight, None, *geometry).shape), some_of(3)
    yield call("convolution_backward", grad, x, weight, [groups * target], *geometry, wanted, gives=digits(wanted))
    yield call("conv2d", t(groups * source, 5, 5), t(groups * 2, source, 2, 2), groups=groups)


@family
def planes():
    x = t(*sizes(random.randint(1, 2)), 6, 5)
    pooled, indices = run("max_pool2d_with_indices", x, [2, 2])
    yield call("max_pool2d_with_indices", x, [2, 2], gives="0 1")
    yield call("max_pool2d_with_indices_backward", pooled, x, [2, 2], [], [0], [1], False, indices)
    yield call("_adaptive_avg_pool2d", x, [3, 4])
    yield call("reflection_pad2d", x, [1, 2, 0, 1])
    images, channels = sizes(2)
    yield call("upsample_nearest2d.vec", t(images, channels, 3, 4), None, [2.0, 2.0])
    yield call("upsample_bilinear2d_backward", t(images, channels, 6, 7), [6, 7], [images, channels, 3, 4], False)


@family
def rows_and_reductions():
    shape = sizes(random.randint(3, 4))
    x, dim, keep = t(*shape), random.randrange(-3, 3), coin()
    dims = random.sample(range(3), 2)
    yield call("_softmax", x, dim, False)
    yield call("_log_softmax_backward_data", t(*shape), x, dim, torch.float64)
    yield call("cumsum_", t(*shape), dim, gives="0 self")
    yield call("topk", x, 2, dim, gives="0 1")
    yield call("sort.values", x, dim, values=t(0), indices=t(0).long(), gives="0 1 values indices")
    yield call("roll", x, [1, 2], dims)
    yield call("sum.dim_IntList", x, dims, keep)
    yield call("var_mean.correction", x, dims, keepdim=keep, gives="0 1")
    yield call("linalg_vector_norm", x, 2, dims, keep)
    yield call("argmax", x, dim, keep)
    yield call("max.dim", x, dim, keep, gives="0 1")
    yield call("max.other", x, broadcast(*shape))
    both = torch.cat([x, t(*shape)], dim)
    yield call("npu.npu_swiglu", both, dim)
    yield call("npu.npu_swiglu_backward", x, both, dim)
    yield call("npu.npu_scaled_masked_softmax", x, t(1, *shape[1:]) > 0, 0.5)
    yield call("npu.npu_dynamic_quant", x, smooth_scales=t(shape[-1]), gives="0 1")
    b, s, n = sizes(3)
    tables = [t(1, s, 1, 4).requires_grad_() for _ in range(2)]
    yield call("npu.npu_rotary_mul", t(b, s, n, 4), *tables, random.choice(["half", "interleave"]))
    yield call("npu.npu_rotary_mul_backward", t(b, s, n, 4), t(b, s, n, 4), *tables, gives="0 1 2")


@family
def norms():
    rows, width, wanted = sizes(random.randint(1, 2)), sizes(random.randint(1, 2)), some_of(3)
    x, grad, weight, bias = t(*rows, *width), t(*rows, *width), t(*width), t(*width)
    mean, rstd = (dense(*rows, *[1] * len(width)) for _ in range(2))
    yield call("native_layer_norm", x, width, maybe(weight), maybe(bias), 1e-5, gives="0 1 2")
    yield call("native_layer_norm_backward", grad, x, width, mean, rstd, weight, bias, wanted, gives=digits(wanted))
    yield call("_fused_rms_norm", x, width, weight, 1e-6, gives="0 1")
    yield call("_fused_rms_norm_backward", grad, x, width, rstd, weight, [True, True], gives="0 1")
    yield call("npu.npu_add_rms_norm", x, grad, weight, gives="0 1 2")
    yield call("npu.npu_rms_norm_backward", grad, x, weight, rstd, gives="0 1")

    images, groups, members = sizes(3)
    channels = groups * members
    x, grad = dense(images, channels, 3, 2), dense(images, channels, 3, 2)
    weight, bias, mean, variance = (t(channels).abs() for _ in range(4))
    updated = "0 1 2 running_mean running_var"
    yield call("native_batch_norm", x, weight, bias, mean, variance, True, 0.1, 1e-5, gives=updated)
    yield call("cudnn_batch_norm", x, weight, bias, mean, variance, True, 0.1, 1e-5, gives=updated)
    yield call("_native_batch_norm_legit_no_training", x, weight, bias, mean, variance, 0.1, 1e-5)
    saved = (mean, variance, t(channels), t(channels))
    yield call("native_batch_norm_backward", grad, x, weight, *saved, coin(), 1e-5, wanted, gives=digits(wanted))
    yield call("cudnn_batch_norm_backward", x, grad, weight, *saved, 1e-5, t(7).byte(), gives="0 1 2")
    counts, statistics = (images, channels, 6, groups), (dense(images, groups), dense(images, groups))
    yield call("native_group_norm", x, weight, bias, *counts, 1e-5, gives="0 1 2")
    yield call("native_group_norm_backward", grad, x, *statistics, weight, *counts, wanted, gives=digits(wanted))
    yield call("npu.npu_group_norm_silu", x, weight, bias, groups, gives="0 1 2")


@family
def losses():
    rows, classes = sizes(2, 4, 7)
    scores, ignored, reduction = t(rows, classes), random.choice([-100, 0, 2]), random.randrange(3)
    target = torch.randint(classes, (rows,))
    target[:2] = torch.tensor([ignored, 1])
    weight, grad = maybe(t(classes).abs()), t() if reduction else t(rows)
    yield call("nll_loss_forward", scores, target, None, random.randint(1, 2), ignored, gives="0 1")
    yield call("nll_loss_forward", scores, target, weight, 0, ignored)
    yield call("nll_loss2d_forward", t(2, classes, 3, 4), torch.randint(classes, (2, 3, 4)), None, 1, 0, gives="0 1")
    yield call("nll_loss_backward", grad, scores, target, weight, reduction, ignored, t().abs())
    yield call("mse_loss", scores, t(rows, classes), 0)
    yield call("mse_loss_backward", t() if reduction else t(rows, classes), scores, t(rows, classes), reduction)
    word = ("none", "mean", "sum")[reduction]
    yield call("npu.npu_cross_entropy_loss", scores, target, weight, word, ignored, gives="1" if reduction else "0 1")
    options = {"reduction": word, "ignore_index": ignored}
    yield call("npu.npu_cross_entropy_loss_backward", grad.reshape(-1), scores, target, weight, **options)
    yield call("npu.npu_softmax_cross_entropy_with_logits", scores, t(rows, classes))
    yield call("npu.npu_softmax_cross_entropy_with_logits_backward", t(rows), scores, t(rows, classes))


@family
def lookups():
    rows, width = random.randint(1, 9), random.randint(2, 5)
    tokens = torch.randint(rows, sizes(random.randint(1, 2)))
    yield call("embedding", t(rows, width), tokens, rows - 1)
    yield call("embedding_dense_backward", t(*tokens.shape, width), tokens, rows, random.randint(-1, rows - 1), coin())
    shape, dim = sizes(3), random.randrange(-3, 3)
    x, index = t(*shape), torch.randint(shape[dim], (6,))
    yield call("index_select", x, dim, index)
    yield call("index_add_", t(*shape), dim, index, x.index_select(dim, index), gives="0 self")
    narrower = list(shape)
    narrower[dim - 1 if dim > -3 else 2] = 1
    spread = torch.randint(shape[dim], random.choice([shape, narrower]))
    yield call("gather", x, dim, spread)
    yield call("scatter_add", x, dim, spread, t(*shape))
    yield call("index.Tensor", x, [None, torch.randint(shape[1], (3, 2))])
    yield call("index_put_", t(*shape), [torch.randint(shape[0], (4,))], broadcast(4, *shape[1:]), True, gives="0 self")


@family
def copies():
    shape, dim = sizes(3), random.randrange(-3, 3)
    x = t(*shape)
    yield call("cat", [t(0), x, x.narrow(dim, 0, 1), x], dim)
    yield call("stack", [x, t(*shape)], random.randrange(-4, 4))
    yield call("constant_pad_nd", x, [0, 0, 1, -1], 3.0)
    yield call("slice_backward", x.narrow(dim, 1, shape[dim] - 1), shape, dim, 1, 99, 1)
    yield call("select_backward", x.select(dim, 0), shape, dim, 1)
    yield call("select_scatter", t(*shape), x.select(dim, 0), dim, 1)
    yield call("triu", x, 1)
    yield call("repeat", x, [2, 1, 3, 1])
    yield call("repeat_interleave.self_int", x, 3, dim)
    yield call("reshape", x, [shape[0], -1])


def packed(mask):
    bits = torch.nn.functional.pad(mask.flatten(), (0, -mask.numel() % 128)).view(-1, 8)
    return (bits << torch.arange(8)).sum(1).byte()


@family
def dropout():
    shape = [*sizes(random.randint(0, 2)), random.choice([5, 8, 24])]
    yield call("native_dropout_backward", t(*shape), t(*shape) > 0, 2.0)
    shape[-1] = 24
    yield call("native_dropout_backward", t(*shape), packed(t(*shape) > 0), 2.0)
    yield call("npu.npu_dropout_backward", t(*shape), packed(t(*shape) > 0), 0.25)


@family
def attention():
    batch, key_heads, queries, keys = sizes(4)
    heads = key_heads * random.randint(1, 3)
    q, k, v = t(batch, heads, queries, 4), t(batch, key_heads, keys, 4), t(batch, key_heads, keys, 3)
    bias, causal = maybe(t(random.choice([1, batch]), random.choice([1, heads]), queries, keys)), coin()
    yield call("scaled_dot_product_attention", q, k, v, maybe(t(queries, keys)), enable_gqa=True)
    yield call("_scaled_dot_product_flash_attention", q, k, v, 0.0, causal, gives="0 1")
    yield call("_scaled_dot_product_flash_attention_for_cpu", q, k, v, attn_mask=bias, gives="0 1")
    yield call("_scaled_dot_product_efficient_attention", q, k, v, bias, False)
    yield call("_scaled_dot_product_cudnn_attention", q, k, v, bias, True, gives="0 1")
    grad, out = t(batch, heads, queries, 3), t(batch, heads, queries, 3)
    state, packing = (torch.zeros(2).long(), torch.zeros(()).long()), (None, None, queries, keys)
    flash = (grad, q, k, v, out, t(batch, heads, queries), *packing, 0.0, causal, *state)
    yield call("_scaled_dot_product_flash_attention_backward", *flash, gives="0 1 2")
    cudnn = (grad, q, k, v, out, t(batch, heads, queries, 1), *state, bias, *packing, 0.0, causal)
    yield call("_scaled_dot_product_cudnn_attention_backward", *cudnn, gives="0 1 2")
    wanted = some_of(4)
    efficient = (grad, q, k, v, t(batch, heads, queries, keys), out, t(batch, heads, 32), *state, 0.0, wanted)
    yield call("_scaled_dot_product_efficient_attention_backward", *efficient, gives=digits(wanted))


def laid_out(letters, batch, heads, tokens, width):
    lengths = {"B": batch, "N": heads, "S": tokens, "T": tokens, "D": width, "H": heads * width}
    return t(*(lengths[letter] for letter in letters))


TRIANGLE = torch.ones(200, 200, dtype=torch.bool).triu(1)


@family
def fusion_attention():
    for letters in ("BNSD", "BSND", "BSH", "SBH", "TND"):
        batch, key_heads, queries = sizes(3)
        heads, keys, mode = key_heads * random.randint(1, 3), queries + 2, random.choice([0, 2, 3, 6])
        options = {"sparse_mode": mode, "sink": maybe(t(heads)), "prefix": sizes(batch) if mode == 6 else None}
        version = random.choice(["", "_v2", "_v3"])
        if letters == "TND":
            lengths = [sizes(batch, 1, 3), sizes(batch, 3, 5)]
            ends = [[*accumulate(each), 0] for each in lengths]
            ends = [torch.tensor(each) for each in ends] if version == "_v3" else ends
            options |= {"actual_seq_qlen": ends[0], "actual_seq_kvlen": ends[1], "atten_mask": TRIANGLE}
            options["softmax_layout"], (queries, keys) = random.choice(["", "TND"]), map(sum, lengths)
        else:
            mask = random.choice([t(queries, keys), t(batch, 1, queries, keys), t(batch, heads, queries, keys)]) > 0.5
            mask[..., 0] = False
            options |= {"atten_mask": TRIANGLE if mode else mask, "pse": maybe(t(1, heads, queries, keys))}
        q, dy = (laid_out(letters, batch, heads, queries, width) for width in (4, 3))
        k, v = (laid_out(letters, batch, key_heads, keys, width) for width in (4, 3))
        forward = call(f"npu.npu_fusion_attention{version}", q, k, v, heads, letters, **options, gives="0 1 2")
        yield forward
        saved = dict(zip(("attention_in", "softmax_max", "softmax_sum"), computed(*forward[:2]), strict=True))
        yield call(
            f"npu.npu_fusion_attention_grad{version}", q, k, v, dy, heads, letters, **saved, **options, gives="0 1 2"
        )


@family
def infer_attention():
    for name in ("BNSD", "BSH", "BNSD_BSND", "BSH_NBSD", "TND", "TND_NTD"):
        letters, (batch, key_heads), paged = name.split("_")[0], sizes(2), coin()
        heads, own, seen = key_heads * random.randint(1, 2), sizes(batch, 1, 3), sizes(batch, 4, 9)
        queries, keys, mode = random.choice([1, 3]), 9, random.choice([0, 3])
        if letters == "TND":
            queries, keys = sum(own), sum(seen)
            own, seen = list(accumulate(own)), seen if paged else list(accumulate(seen))
        decoding = letters != "TND" and queries == 1
        mask = t(batch, 9) > 1 if decoding else random.choice([t(3, 9), t(batch, 3, 9), t(batch, heads, 3, 9)]) > 1
        options = {"input_layout": name, "num_key_value_heads": key_heads, "sparse_mode": mode}
        options |= {"atten_mask": TRIANGLE if mode else mask}
        shape = random.choice([(40, 4, key_heads * 6), (40, key_heads, 4, 6), (40, key_heads, 2, 4, 3)])
        k, v = (t(*shape) if paged else laid_out(letters, batch, key_heads, keys, 6) for _ in range(2))
        if paged:
            options |= {"block_table": torch.randperm(40)[: batch * 4].view(batch, 4).int(), "block_size": 4}
        q = laid_out(letters, batch, heads, queries, 6)
        first = {"actual_seq_lengths": own, "actual_seq_lengths_kv": seen, "num_heads": heads} | options
        yield call("npu.npu_fused_infer_attention_score", q, k, v, **first, softmax_lse_flag=True, gives="0 1")
        out = [t(*run("npu.npu_fused_infer_attention_score", q, k, v, **first)[0].shape), t(1)]
        second = {"actual_seq_qlen": own, "actual_seq_kvlen": seen, "num_query_heads": heads} | options
        second |= {"learnable_sink": t(heads), "workspace": t(9), "out": out}
        if options["sparse_mode"]:  # else rows are free, and the reference fills them in `out` but not in the result
            yield call("npu.npu_fused_infer_attention_score_v2.out", q, k, v, **second, gives="0 out[0]")


@family
def cache_writes():
    tokens, heads, blocks, tiled = *sizes(3, 3, 5), coin()
    key, value, slots = t(tokens, heads, 6), t(tokens, heads, 6), torch.randperm(blocks * 4)[:tokens].int()
    slots[0] = -1
    caches = [t(blocks, heads * 2, 4, 3) if tiled else t(blocks, 4, heads, 6) for _ in range(2)]
    mode, written = {} if tiled else {"cache_mode": "Norm"}, "key_cache? value_cache?"
    yield call("npu.npu_scatter_pa_kv_cache", key, value, *caches, slots, **mode, gives=written)
    yield call("npu.npu_scatter_pa_kv_cache_functional", key, value, *caches, slots, **mode, gives="0 1")
    yield call("atb._npu_reshape_and_cache", key, value, *caches, slots, gives=written)
    places = torch.randperm(blocks * 4)[:tokens]
    yield call("npu.npu_scatter_nd_update_", t(blocks * 4, heads, 6), places[:, None], key, gives="0 input")
    yield call("npu.npu_scatter_nd_update", t(blocks, 4, heads, 6), torch.stack([places // 4, places % 4], 1), key)
    starts = torch.randint(7, (tokens,))
    yield call("npu.scatter_update_", t(tokens, heads, 8, 6), starts, t(tokens, heads, 2, 6), -2, gives="0 input")
