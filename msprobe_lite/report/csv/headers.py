"""Lists mindstudio-probe's Chinese column names, each with our English translation."""

from typing import NamedTuple


class Header(NamedTuple):
    """A column name or a label, in both languages."""

    zh: str
    en: str

    def in_language(self, language: str) -> str:
        """Return the English text for "en", and otherwise the Chinese one."""
        return self.en if language == "en" else self.zh


# The columns of the three-way details. Each holds a figure of a standard, or the outcome of one of its tests.
THREE_WAY = {
    ("figure", "small_fail_rate"): Header("小值域错误比值", "Small Value Error Ratio"),
    ("test", "small_fail_rate"): Header("小值域判定结果", "Small Value Status"),
    ("figure", "rmse"): Header("均方根误差比值", "RMSE Ratio"),
    ("test", "rmse"): Header("均方根误差判定结果", "RMSE Status"),
    ("figure", "max_rel"): Header("相对误差最大值比值", "Max Relative Error Ratio"),
    ("test", "max_rel"): Header("相对误差最大值判定结果", "Max Relative Error Status"),
    ("figure", "mean_rel"): Header("相对误差平均值比值", "Mean Relative Error Ratio"),
    ("test", "mean_rel"): Header("相对误差平均值判定结果", "Mean Relative Error Status"),
    ("figure", "balance"): Header("误差均衡性比值", "Error Balance Ratio"),
    ("test", "balance"): Header("误差均衡性判定结果", "Error Balance Status"),
    ("figure", "nonfinite_fail_rate"): Header("inf/nan错误率", "Inf/NaN Error Rate"),
    ("test", "nonfinite_fail_rate"): Header("inf/nan判定结果", "Inf/NaN Status"),
    ("figure", "rel_fail_rate"): Header("相对误差错误率", "Relative Error Rate"),
    ("test", "rel_fail_rate"): Header("相对误差判定结果", "Relative Error Status"),
    ("figure", "abs_fail_rate"): Header("绝对误差错误率", "Absolute Error Rate"),
    ("test", "abs_fail_rate"): Header("绝对误差判定结果", "Absolute Error Status"),
    ("figure", "mismatch_rate"): Header("二进制一致错误率", "Mismatch Rate"),
    ("test", "mismatch_rate"): Header("二进制一致错误率判定结果", "Mismatch Status"),
    ("figure", "ulp_mean"): Header("ULP误差平均值", "Mean ULP Error"),
    ("figure", "ulp_share"): Header("ULP误差大于阈值占比", "ULP Error Rate"),
    ("figure", "ulp_share_ratio"): Header("ULP误差大于阈值占比比值", "ULP Error Rate Ratio"),
    ("test", "ulp"): Header("ULP误差判定结果", "ULP Status"),
    ("figure", "within_thousandth"): Header("双千指标", "Share Within 1e-3"),
    ("test", "within_thousandth"): Header("双千指标判定结果", "Thousandth Status"),
}
VERDICT = Header("比对结果", "Status")
STANDARD = Header("比对算法", "Standard")
STANDARD_LABELS = {
    "binary": Header("二进制一致法", "binary"),
    "absolute_threshold": Header("绝对阈值法", "absolute threshold"),
    "thousandth": Header("双千指标法", "thousandth"),
    "ulp": Header("ULP误差比对法", "ULP"),
    "benchmark": Header("标杆比对法", "benchmark"),
    "accumulative_error": Header("累积误差比对法", "accumulative error"),
}
# The columns of the two-way details, by figure.
TWO_WAY = {
    "cosine": Header("余弦相似度", "Cosine Similarity"),
    "max_abs": Header("最大绝对误差", "Max Absolute Error"),
    "within_hundredth": Header("双百指标", "Share Within 1e-2"),
    "within_thousandth": THREE_WAY["figure", "within_thousandth"],
    "within_ten_thousandth": Header("双万指标", "Share Within 1e-4"),
    "mismatch_rate": THREE_WAY["figure", "mismatch_rate"],
    "balance": Header("误差均衡性", "Error Balance"),
    "rmse": Header("均方根误差", "RMSE"),
    "small_fail_rate": Header("小值域错误占比", "Small Value Error Rate"),
    "max_rel": Header("相对误差最大值", "Max Relative Error"),
    "mean_rel": Header("相对误差平均值", "Mean Relative Error"),
    "nonfinite_fail_rate": THREE_WAY["figure", "nonfinite_fail_rate"],
    "rel_fail_rate": THREE_WAY["figure", "rel_fail_rate"],
    "abs_fail_rate": THREE_WAY["figure", "abs_fail_rate"],
    "ulp_max": Header("ULP误差最大值", "Max ULP Error"),
    "ulp_mean": THREE_WAY["figure", "ulp_mean"],
    "ulp_share": THREE_WAY["figure", "ulp_share"],
}
