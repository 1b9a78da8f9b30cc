"""The operators that turn a small difference between two healthy runs into a larger one."""

from msprobe_lite.operators.names import families

# A near tie may fall either way, and another element is then taken.
CHOOSE = families("""
    topk sort argsort argmax argmin kthvalue round npu::npu_moe_gating_top_k_softmax npu::npu_moe_gating_top_k
    npu::npu_sort_v2
""")
# In a backward pass: a slope jumps at some input, and rounding decides on which side an element lies.
KINK = families("""
    threshold_backward hardtanh_backward leaky_relu_backward _prelu_kernel_backward hardswish_backward
    hardsigmoid_backward hardshrink_backward softshrink_backward max_pool2d_with_indices_backward
    max_pool3d_with_indices_backward adaptive_max_pool2d_backward adaptive_max_pool3d_backward
    value_selecting_reduction_backward grid_sampler_2d_backward grid_sampler_3d_backward sgn sign ge gt le lt eq
""")
# Their backward may add up a weight's gradient in its own dtype, rounding after every row. Torch's CPU kernels do.
ACCUMULATE = families("native_layer_norm native_group_norm embedding")
# The error of an angle grows with its size, and the result's size does not.
TURN = families("sin cos polar")


def sharpens(name: str) -> bool:
    """Whether that family takes a softmax, whose relative error is the absolute error of its scores."""
    return any(word in name for word in ("softmax", "attention", "cross_entropy"))
