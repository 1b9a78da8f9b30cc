"""Which kind of work each family of operators does. A family that is in no set is ordinary floating-point work."""

from functools import lru_cache
from typing import Any

import torch

from msprobe_lite.operators.names import families, family
from msprobe_lite.operators.schemas import Overload, find, why_nothing_to_check

NPU_CASTS = families("""
    npu::npu_dtype_cast npu::_npu_dtype_cast npu::npu_dtype_cast_backward npu::_npu_dtype_cast_backward
""")
CASTS = NPU_CASTS | families("_to_copy to copy _copy_from _copy_from_and_resize type_as")

# Each result is one of the inputs or a constant, at most cast or negated, so there is one right answer.
EXACT = CASTS | families("""
    clone contiguous reshape reshape_as flatten ravel resolve_conj resolve_neg lift_fresh_copy _reshape_copy cat stack
    _chunk_cat split_with_sizes_copy unbind_copy view_copy permute_copy transpose_copy t_copy expand_copy slice_copy
    select_copy narrow_copy unfold_copy diagonal_copy squeeze_copy unsqueeze_copy split_copy alias_copy repeat tile
    repeat_interleave flip roll rot90 tril triu diag_embed block_diag pixel_shuffle pixel_unshuffle channel_shuffle
    im2col constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d index _unsafe_index index_select gather take masked_select embedding index_copy index_fill
    masked_fill masked_scatter masked_scatter_backward slice_scatter select_scatter diagonal_scatter slice_backward
    select_backward diagonal_backward where fill zero zeros zeros_like new_zeros ones ones_like new_ones full full_like
    new_full scalar_tensor eye neg copysign sign ceil floor trunc relu threshold threshold_backward hardtanh
    hardtanh_backward clamp clamp_min clamp_max maximum minimum fmax fmin max min amax amin aminmax cummax cummin sort
    topk kthvalue median nanmedian mode max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
    adaptive_max_pool3d max_unpool2d max_unpool3d nan_to_num nextafter complex conj_physical _conj_physical _unique
    _unique2 unique_dim unique_consecutive npu::npu_confusion_transpose npu::npu_confusion_transpose_backward
    npu::npu_sort_v2 npu::npu_format_cast npu::_npu_format_cast npu::npu_scatter_nd_update npu::scatter_update
    npu::npu_scatter_pa_kv_cache npu::npu_scatter_pa_kv_cache_functional atb::_npu_reshape_and_cache
    npu::npu_moe_init_routing npu::npu_moe_token_permute
    fsdp::all_gather_copy_in fsdp::split_with_sizes_copy fsdp::chunk_cat
""")

# They move data, unless one of these arguments makes them add it up.
MOVES_UNLESS_REDUCING = families("index_put _index_put_impl _unsafe_index_put put scatter")
_REDUCING_ARGUMENTS = ("accumulate", "reduce")

OPTIMIZERS = families("_fused_adam _fused_adamw _fused_sgd _fused_adagrad npu::npu_apply_adam_w npu::npu_apply_adam")

# In place, these add a term to their destination, and the term is what has to be right.
UPDATES = OPTIMIZERS | families("add sub addcmul addcdiv")

# Each element comes from a few correctly rounded operations, so its error owes nothing to its neighbours.
ARITHMETIC = UPDATES | families("""
    rsub mul div true_divide reciprocal sqrt rsqrt lerp abs native_dropout_backward leaky_relu leaky_relu_backward
    _amp_foreach_non_finite_check_and_unscale npu::npu_dropout_backward npu::npu_dynamic_quant
""")
CORRECTLY_ROUNDED = families("add sub rsub mul")
# Nothing cancels inside these, and their small results are the ones that matter.
KEEP_RELATIVE_ACCURACY = ARITHMETIC | families("exp exp2 expm1 log1p pow square")
# Stock operators have a tag for this.
_POINTWISE = ARITHMETIC | families("""
    npu::fast_gelu npu::npu_fast_gelu npu::npu_fast_gelu_backward npu::npu_gelu
    npu::npu_gelu_backward npu::npu_mish npu::npu_mish_backward npu::npu_swiglu npu::npu_swiglu_backward
    npu::npu_rotary_mul
""")

# These gradients choose a branch by comparing the forward call's input. For a NaN, either branch is right.
BRANCHING_GRADIENTS = families("""
    threshold_backward hardtanh_backward hardshrink_backward softshrink_backward hardsigmoid_backward
    hardswish_backward leaky_relu_backward elu_backward
""")

# Solvers and factorizations. LAPACK and its equivalents give no defined result for a matrix that is not finite.
NEEDS_FINITE_MATRICES = families("""
    _linalg_svd _linalg_eigh linalg_eig _linalg_eigvals linalg_eigvals linalg_qr geqrf ormqr linalg_householder_product
    cholesky linalg_cholesky_ex cholesky_inverse cholesky_solve linalg_lu linalg_lu_factor_ex linalg_lu_solve
    linalg_ldl_factor_ex linalg_ldl_solve _linalg_solve_ex linalg_solve_triangular triangular_solve linalg_inv_ex
    linalg_pinv linalg_lstsq _linalg_det _linalg_slogdet linalg_matrix_exp
""")

# Linear in their floating inputs. Devices add the contributions up in the output itself, in any order.
ACCUMULATES_IN_OUTPUT = MOVES_UNLESS_REDUCING | families("""
    index_add scatter_add scatter_reduce index_reduce embedding_dense_backward _embedding_bag_backward
    _embedding_bag_dense_backward col2im unfold_backward max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward avg_pool2d_backward
    avg_pool3d_backward _adaptive_avg_pool2d_backward _adaptive_avg_pool3d_backward reflection_pad1d_backward
    reflection_pad2d_backward reflection_pad3d_backward replication_pad1d_backward replication_pad2d_backward
    replication_pad3d_backward upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward
    upsample_bicubic2d_backward _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward
    npu::npu_gather_backward
""")

PRODUCTS = families("""
    mm bmm addmm baddbmm addbmm mv addmv matmul matmul_backward linear _addmm_activation einsum tensordot _trilinear
    _grouped_mm _scaled_mm npu::npu_linear npu::npu_linear_backward npu::npu_grouped_matmul
""")
CONVOLUTIONS = families("""
    convolution _convolution convolution_backward conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d cudnn_convolution cudnn_convolution_transpose _cudnn_rnn _cudnn_rnn_backward
""")

# They leave parts of their output as they found them, which may be memory that nobody has written yet.
LEAVES_GAPS = families("""
    _grouped_mm npu::npu_grouped_matmul npu::npu_moe_init_routing_v2 npu::npu_fused_infer_attention_score
    npu::npu_fused_infer_attention_score_v2
""")

# Operators with a reference of ours that return a list of tensors. Other references may leave outputs out.
RETURNS_A_LIST = families("npu::npu_grouped_matmul")

# Their result depends on memory that is not among their arguments' elements.
READS_STORAGE = families("as_strided_copy as_strided_scatter")
# They act on the machine or the process that replays them: on its files, its output, its autograd state or its caches.
_ACTS_ON_HOST = families("""
    from_file _print save _backward get_gradients retain_grad requires_grad set_data _propagate_xla_data
    _cslt_sparse_mm_search
""")
# They take a tensor's bytes for an address, or strides that nobody checks; torch's tests of itself may do anything.
_FOLLOWS_ADDRESSES = families("""
    _wrapped_linear_prepack _wrapped_quantized_linear_prepacked quantized_lstm quantized_gru quantized_lstm_cell
    quantized_gru_cell quantized_rnn_relu_cell quantized_rnn_tanh_cell _reshape_alias_copy _nested_view_from_buffer_copy
""")
_UNFIT_PREFIXES = ("fbgemm_", "_test_")

# Random operators whose elements are all drawn alike, with the position of the output that holds the draw.
DRAWN_OUTPUT = {"native_dropout": 1, "npu::_npu_dropout": 1} | dict.fromkeys(
    families("bernoulli uniform normal rand rand_like randn randn_like randint randint_like randperm exponential"), 0
)

_OFF_SWITCHES = ("train", "training", "dropout_p", "dropout")


def is_exact(op: str, arguments: dict[str, Any]) -> bool:
    if family(op) in MOVES_UNLESS_REDUCING:
        return not any(arguments.get(name) for name in _REDUCING_ARGUMENTS)
    return family(op) in EXACT


@lru_cache(maxsize=4096)
def is_pointwise(op: str) -> bool:
    found = find(op)
    return family(op) in _POINTWISE or (found is not None and torch.Tag.pointwise in found.tags)


@lru_cache(maxsize=4096)
def only_computes(op: Overload) -> bool:
    """Whether a client may have this aten operator run on the server."""
    name, schema = family(str(op)), op._schema
    # TorchScript's own operators, such as `manual_seed`, have no kernel.
    if not torch._C._dispatch_has_kernel(op.name()) or why_nothing_to_check(op):
        return False
    if name in _ACTS_ON_HOST or name in _FOLLOWS_ADDRESSES or name.startswith(_UNFIT_PREFIXES):
        return False
    # With no tensor going in or out, it can only read or change a setting.
    return any("Tensor" in str(value.type) for value in (*schema.arguments, *schema.returns))


def is_random(op: str, arguments: dict[str, Any]) -> bool:
    """`arguments` must include the defaults: the tag is on whatever *can* draw, such as attention without dropout."""
    if "keep_prob" in arguments:
        return bool(arguments["keep_prob"] < 1)
    if (found := find(op)) is not None:
        can_draw = torch.Tag.nondeterministic_seeded in found.tags
    else:
        # torch_npu's tags cannot be trusted in either direction, and the server does not have them.
        can_draw = "dropout" in op and not family(op).endswith(("_backward", "_grad"))
    switches = [arguments[switch] for switch in _OFF_SWITCHES if arguments.get(switch) is not None]
    return can_draw and all([*switches, arguments.get("p", 1) if "dropout" in op else 1])


def may_draw(op: Overload, arguments: dict[str, Any]) -> bool:
    """For the client, which errs on the side of yes."""
    foreign = op.namespace != "aten" and "keep_prob" not in arguments
    suspicious = torch.Tag.nondeterministic_seeded in op.tags or "seed" in arguments
    return is_random(str(op), arguments) or (foreign and suspicious)
