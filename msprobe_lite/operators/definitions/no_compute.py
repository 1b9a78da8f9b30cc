"""Defines the operators that are not checked: they compute nothing, or it is not safe to replay them."""

from msprobe_lite.operators.define import define, define_each
from msprobe_lite.operators.spec import OpFlag, OpKind

# Allocation.
define_each(
    "aten::empty",
    "aten::empty_strided",
    "aten::empty_permuted",
    "npu::empty_with_format",
    "npu::_npu_fused_infer_attention_score_get_max_workspace",
    "npu::_npu_fused_infer_attention_score_v2_get_max_workspace",
    "npu::_npu_fusion_attention_v3_get_max_workspace",
    "npu::_npu_fusion_attention_grad_v3_get_max_workspace",
    kind=OpKind.NO_COMPUTE,
    flags=OpFlag.ALLOCATES,
)
define_each(
    "aten::_efficientzerotensor",
    "aten::resize",
    "aten::resize_as",
    "aten::_resize_output",
    "aten::set",
    "aten::_pin_memory",
    "aten::pin_memory",
    "aten::record_stream",
    "npu::npu_change_data_ptr",
    kind=OpKind.NO_COMPUTE,
)
define_each(
    "aten::empty_like",
    "aten::new_empty",
    "aten::new_empty_strided",
    kind=OpKind.NO_COMPUTE,
    flags=OpFlag.ALLOCATES | OpFlag.SHAPE_ONLY_INPUT,
)

# Queries.
define_each(
    "aten::_local_scalar_dense", "aten::item", "aten::is_nonzero", kind=OpKind.NO_COMPUTE, flags=OpFlag.READS_ON_HOST
)
define_each(
    "aten::size",
    "aten::stride",
    "aten::numel",
    "aten::dim",
    "aten::storage_offset",
    "aten::sym_size",
    "aten::sym_stride",
    "aten::sym_numel",
    "aten::sym_storage_offset",
    "aten::is_contiguous",
    "aten::sym_is_contiguous",
    "aten::is_same_size",
    "aten::is_set_to",
    "aten::is_pinned",
    "aten::is_floating_point",
    "aten::is_complex",
    "aten::is_conj",
    "aten::is_neg",
    "aten::is_inference",
    "aten::is_coalesced",
    "aten::result_type",
    "aten::_has_compatible_shallow_copy_type",
    "aten::_has_same_storage_numel",
    "npu::get_npu_format",
    "npu::get_storage_size",
    kind=OpKind.NO_COMPUTE,
)

# Assertions and output.
define_each(
    "aten::_assert_async",
    "aten::_assert_scalar",
    "aten::_assert_tensor_metadata",
    "aten::_linalg_check_errors",
    "aten::sym_constrain_range",
    "aten::sym_constrain_range_for_size",
    "aten::_print",
    kind=OpKind.NO_COMPUTE,
)

# Choosing and preparing a backend's kernel.
define_each(
    "aten::_fused_sdp_choice",
    "aten::_use_cudnn_ctc_loss",
    "aten::_use_miopen_ctc_loss",
    "aten::_cudnn_rnn_flatten_weight",
    "aten::_cudnn_init_dropout_state",
    kind=OpKind.NO_COMPUTE,
)

define("aten::lift_fresh", flags=OpFlag.ADOPTS_HOST_DATA)

# Views whose schema does not say so.
define_each("aten::_unsafe_view", "aten::unsafe_chunk", "aten::_reshape_alias", kind=OpKind.VIEW)
define_each("aten::unsafe_split", "aten::unsafe_split_with_sizes", kind=OpKind.VIEW, flags=OpFlag.VIEWS_INSIDE)

# These act on the machine or the process that runs them: on its files, its autograd state or its caches.
define_each(
    "aten::from_file",
    "aten::save",
    "aten::_backward",
    "aten::get_gradients",
    "aten::retain_grad",
    "aten::requires_grad_",
    "aten::set_data",
    "aten::_propagate_xla_data",
    "aten::_cslt_sparse_mm_search",
    flags=OpFlag.UNSAFE_TO_REPLAY,
)

# These use a tensor's bytes as an address, or take strides that nobody checks.
define_each(
    "aten::_wrapped_linear_prepack",
    "aten::_wrapped_quantized_linear_prepacked",
    "aten::quantized_lstm",
    "aten::quantized_gru",
    "aten::quantized_lstm_cell",
    "aten::quantized_gru_cell",
    "aten::quantized_rnn_relu_cell",
    "aten::quantized_rnn_tanh_cell",
    "aten::_reshape_alias_copy",
    "aten::_nested_view_from_buffer_copy",
    flags=OpFlag.UNSAFE_TO_REPLAY,
)
