// The outcome and the settings.
translations({
  "Overview": "概览",
  "Timeline": "时间线",
  "Calls": "调用",
  "Coverage": "覆盖情况",
  "Settings": "运行配置",
  "Reading the run: {percent}. Until it is read, only the calls that did not pass are shown.": "正在读取本次运行：{percent}。读完之前只显示未通过的调用。",
  "Run": "运行",
  "Device": "设备",
  "not recorded": "未记录",
  "Chip": "芯片",
  "Versions": "版本",
  "Ranks": "Rank",
  "Call sites checked": "已检查的调用点",
  "{checked} of {all}": "{checked} / {all}",
  "Rank {rank}": "Rank {rank}",
  "Results are stored in": "结果文件",
  "Setting": "配置项",
  "This run has not recorded its settings.": "本次运行没有记录配置。",
});

// The module tree.
translations({
  "Modules": "模块",
  "All modules": "全部模块",
  "outside any module": "模块之外",
  "Only this module and those inside it:": "只显示此模块及其子模块：",
  "Apart from the calls, the figures are those of {name}.": "除调用列表外，其余数据均为 {name} 的数据。",
  "Show all modules": "显示全部模块",
  "partly checked in the first step": "第一步只检查了一部分",
  "{share} checked in the first step": "第一步检查了 {share}",
  "Running: no wrong operator so far": "运行中：目前未发现有错的算子",
  "not checked": "未检查",
  "{n} call|{n} calls": "{n} 次调用",
  "{n} error|{n} errors": "{n} 个错误",
  "{n} Warning|{n} Warnings": "{n} 个警告",
  "Modules inside {name}": "{name} 的子模块",
  "Show {n} more": "显示其余 {n} 项",
  "and {n} more": "及另外 {n} 项",
});

// The findings.
translations({
  "Findings": "发现的问题",
  "No checked call has an error or a Warning.": "已检查的调用中没有错误，也没有警告。",
  "No call was checked.": "没有检查任何调用。",
  "{n} less severe findings are not listed. The table of calls has their calls.": "另有 {n} 个较轻的问题未列出，可在调用列表中查看。",
  "This run has no finding {name}.": "本次运行中没有问题 {name}。",
  "Notes": "备注",
  "suspicious argument": "可疑参数",
  "{calls} of {n} call|{calls} of {n} calls": "{n} 次调用中的 {calls} 次",
  "from step {step}": "从第 {step} 步起",
  "unbounded error": "误差无界",
  "at most {n} ULP": "不超过 {n} ULP",
  "{size} of a typical value": "典型值的 {size}",
  "{size}× a typical value": "典型值的 {size} 倍",
  "{size}× the bound": "误差上界的 {size} 倍",
  "Size of the error: {n} of 5": "误差大小：{n} 级，共 5 级",
  "Gaps: work that has no verdict": "检查缺口：没有结论的计算",
  "To close it:": "解决办法：",
  "What to do next": "下一步",
  "Open {name}, the worst finding.": "查看最严重的问题 {name}。",
  "Write a script that shows the fault of {name} with torch alone, for its authors:": "生成只依赖 torch 的复现脚本，交给 {name} 的开发者：",
  "See whether this explains your problem: replace the operator by its reference. Put your own command after --:": "确认它是否就是原因：用参考实现替换该算子。请把 -- 之后的部分换成你自己的命令：",
  "Test the communication library and the links between these ranks, outside the model.": "脱离模型，单独测试通信库和这些 rank 之间的链路。",
  "Look in the model or its framework, at the module that the message names. No single kernel is known to be wrong.": "请在模型或框架中排查消息所指的模块。这条结果不指向某个具体的 kernel。",
  "Make the change that the message names, and run the job again.": "按消息中的建议修改，然后重新运行。",
  "To go on training meanwhile, turn the compiler off with TORCHDYNAMO_DISABLE=1.": "如需在修复前继续训练，可用 TORCHDYNAMO_DISABLE=1 关闭编译。",
  "Run in eager mode. If the results are then right, look at what changes between the graph's capture and its replay.": "改用 eager 模式运行。如果结果恢复正常，请排查图捕获与图重放之间发生了哪些变化。",
  "The run is still going on. Wait for its end.": "运行仍在进行，请等待结束。",
  "Close the gaps above, and run again. Until then, a wrong kernel may go unnoticed.": "解决上面的缺口后重新运行。在此之前，有错的 kernel 可能被漏掉。",
  "See how much of the run was checked.": "查看本次运行检查了多少内容。",
  "If the loss still differs from a GPU's, check a run there too, and put its folder in place of GPU_RUN:": "如果 loss 仍与 GPU 不一致，请在 GPU 上也检查一次，并把 GPU_RUN 换成那次运行的目录：",
  "If the run is still wrong, have it repeated with one thing changed each time. Put your own command after --:": "如果训练结果仍然不对，可以重复运行，每次只改变一个因素。请把 -- 之后的部分换成你自己的命令：",
  "All findings": "全部问题",
  "Kind": "类型",
  "Where it occurs": "出现位置",
  "in {module}": "位于 {module}",
  "once|{n} times": "1 次|{n} 次",
  "wrong shape or dtype": "形状或 dtype 错误",
  "wrong random numbers": "随机数错误",
  "wrong indices": "下标错误",
  "wrong addresses": "地址错误",
  "The worst call: {name}": "最严重的调用：{name}",
});

// The calls.
translations({
  "Call": "调用",
  "Operator": "算子",
  "Module": "模块",
  "Called inside": "所在的外层调用",
  "Phase": "阶段",
  "Rank": "Rank",
  "Step": "步",
  "Steps": "步",
  "Numeric modes": "数值模式",
  "Source": "源码位置",
  "Argument": "参数",
  "Arguments": "参数",
  "Value, or dtype and shape": "取值，或 dtype 与形状",
  "Output": "输出",
  "Outputs": "输出",
  "Verdict": "结论",
  "dtype and shape": "dtype 与形状",
  "Rule": "规则",
  "Wrong elements": "错误元素数",
  "Largest error": "最大误差",
  "Bound used": "误差 / 上界",
  "{n} more outputs are in the details CSV.": "另有 {n} 个输出，见 details CSV。",
  "By mindstudio-probe's standard “{name}”: {verdict}": "按 mindstudio-probe 的“{name}”标准：{verdict}",
  "This file has plots only for an operator's first calls and its worst one. msprobe-lite view has them all.": "本文件只为每个算子最早的几次调用和最严重的调用保留图表。msprobe-lite view 可查看全部。",
  "Back to the table": "返回列表",
  "This page has no such call.": "本页面中没有这次调用。",
  "Write a script that shows this call with torch alone:": "为这次调用生成只依赖 torch 的复现脚本：",
  "Open the finding that this call belongs to.": "查看这次调用所属的问题。",
  "{first} to {last} of {total}": "第 {first} 至 {last} 条，共 {total} 条",
  "This page is beyond the last call.": "这一页已超出最后一条调用。",
  "No call matches.": "没有符合条件的调用。",
  "This file lists {listed} of the run's {all} calls: the earliest of each status. To search them all, run:": "本文件只列出 {all} 次调用中的 {listed} 次，即每种结论中最早的那些。要搜索全部调用，请运行：",
  "Previous": "上一页",
  "Next": "下一页",
  "Search": "搜索",
  "name, file or message": "名称、文件或消息",
  "Clear filters": "清除筛选",
  "any": "全部",
  "7 or 10-20": "7 或 10-20",
  "Write 7 or 10-20.": "请写成 7 或 10-20。",
  "forward": "前向",
  "backward": "反向",
  "recompute": "重计算",
  "optimizer": "优化器",
});

// The plots.
translations({
  "beyond the bound": "超出上界",
  "near the bound": "接近上界",
  "not the nearest value": "不是最接近的值",
  "wrong": "错误",
  "Index": "下标",
  "input {name}": "输入 {name}",
  "Got": "实际值",
  "Expected": "期望值",
  "Error": "误差",
  "Allowed": "允许误差",
  "The worst elements": "误差最大的元素",
  "expected value": "期望值",
  "Error against {axis}": "误差与“{axis}”的关系",
  "absolute error": "绝对误差",
  "Every red point: {axis} = {values}": "所有红点：{axis} = {values}",
  "others (a sample of each)": "其他元素（两类均为抽样）",
  "x axis": "横轴",
  "{n} in rows {rows}, columns {columns}": "第 {rows} 行、第 {columns} 列中有 {n} 个",
  "Where in the tensor": "在张量中的位置",
  "index along the last axis": "最后一维的下标",
  "other axes, flattened": "其余维度（展平）",
  "Share of a cell's elements that are {marks}:": "每格中“{marks}”的元素占比：",
  "Elements that are {marks}, relative to the fullest cell's {n}:": "“{marks}”的元素数，相对于最多的一格（{n} 个）：",
  "the device under test": "被测设备",
  "torch on the checking host's {device}": "检查主机 {device} 上的 torch",
  "Sizes of the errors": "误差分布",
  "error in ULPs, at most": "误差上限（ULP）",
  "elements": "元素数",
});

// The timeline and the coverage.
translations({
  "the run's first error, in step {step}": "本次运行的首个错误，第 {step} 步",
  "step": "步",
  "Loss": "Loss",
  "Gradient norm": "梯度范数",
  "Learning rate": "学习率",
  "checked calls": "已检查的调用",
  "Whole run": "全部步",
  "Log scale": "对数坐标",
  "List the calls of these steps": "列出这些步的调用",
  "Drag across a chart to select steps. The curves are those of the whole model.": "在图上拖动可选择步的范围。曲线始终是整个模型的。",
  "This run has recorded no loss and no gradients.": "本次运行没有记录 loss 和梯度。",
  "For each stretch of steps, a curve has its lowest and its highest value.": "曲线在每一小段中只保留最小值和最大值。",
  "A part of the recorded curves cannot be read.": "部分曲线数据无法读取。",
  "Steps with findings": "出现问题的步",
  "Checked calls in each step|Checked calls in each {n} steps": "每步检查的调用数|每 {n} 步检查的调用数",
  "The coverage is shown when the run has been read.": "读取完成后显示覆盖情况。",
  "When each module was checked": "各模块何时被检查",
  "Skipped calls": "跳过的调用",
  "Reason": "原因",
  "What the whole run has left out": "整个运行中未检查的内容",
  "accepted gap": "已接受的缺口",
  "Every call that was seen was checked.": "观察到的调用已全部检查。",
  "Terms:": "术语：",
  "Checks of {name} by step": "{name} 在各步的检查情况",
  "own calls": "自身的调用",
  "Steps {first} to {last}": "第 {first} 至 {last} 步",
  "Call sites": "调用点",
  "Last step": "最近检查的步",
  "never": "从未",
  "Longest pause": "最长间隔",
  "{n} step|{n} steps": "{n} 步",
  "{n} or more calls": "至少 {n} 次调用",
  "A cell is {n} step.|A cell is {n} steps.": "每格代表 {n} 步。",
  "{n} more modules are not listed. Sort the table, or select a module.": "另有 {n} 个模块未列出。可对表格排序，或选择一个模块。",
});

// The terms.
translations({
  "call site": "调用点",
  "signature": "签名",
  "window": "窗口",
  "sampled": "采样",
  "invariant": "不变量",
  "operator": "算子",
  "mindstudio-probe call": "mindstudio-probe 调用",
  "collective": "集合通信",
  "watched function": "被 watch 的函数",
  "sweep case": "扫描用例",
  "unseen work": "未捕获的计算",
  "check of a step": "整步检查",
  "compiled graph": "编译图",
  "graph replay": "图重放",
  "Triton launch": "Triton 调用",
  "extension kernel": "扩展 kernel",
  "diagnosis": "诊断",
  "One of torch's operators. Its call is recomputed in fp64, from the inputs that it really had.":
    "torch 的一个算子。它的调用会用当时的真实输入以 fp64 重新计算。",
  "An API call that a mindstudio-probe client sent. It is recomputed from its inputs.":
    "mindstudio-probe 客户端发来的 API 调用，会根据其输入重新计算。",
  "An exchange between ranks, such as an all-reduce. Each rank's result is compared with what all ranks' inputs give.":
    "rank 之间的数据交换，例如 all-reduce。每个 rank 的结果都与根据所有 rank 的输入算出的结果比较。",
  "A function under msprobe_lite.watch. Its results are compared with those of your reference.":
    "由 msprobe_lite.watch 监视的函数。它的结果与你提供的参考实现比较。",
  "One call of a sweep, with generated inputs.":
    "扫描中的一次调用，输入是自动生成的。",
  "Work that was noticed, but whose calls could not be captured.":
    "已被察觉、但其调用无法捕获的计算。",
  "A check of a whole step, such as that its loss and its gradients are finite.":
    "针对整个训练步的检查，例如 loss 和梯度是否为有限值。",
  "Code from torch.compile. Its results are compared with those of the same graph in eager mode and in fp64.":
    "torch.compile 生成的代码。它的结果与同一张图在 eager 模式和 fp64 下的结果比较。",
  "A replay of a CUDA or NPU graph. Its results are compared with those of the same calls in eager mode.":
    "CUDA 图或 NPU 图的一次重放。它的结果与相同调用在 eager 模式下的结果比较。",
  "A launch of a Triton kernel. Its results are compared with those of Triton's interpreter, or of your reference.":
    "Triton kernel 的一次调用。它的结果与 Triton 解释器或你提供的参考实现比较。",
  "A kernel that is called outside torch's dispatcher. Its results are compared with those of your reference.":
    "绕过 torch dispatcher 调用的 kernel。它的结果与你提供的参考实现比较。",
  "Something that holds in every healthy run, such as that the copies of a weight stay equal on all ranks.":
    "任何正常运行都应满足的性质，例如同一权重在各 rank 上的副本保持相等。",
  "A cause that msprobe-lite diagnose found by running your command again with one thing changed.":
    "msprobe-lite diagnose 改变一个因素后重新运行你的命令，由此找到的原因。",
  "error: the result is wrong. Warning: it is suspicious, but not proven wrong. accepted: an error that the config lists as a known issue. SKIP: the call could not be checked.":
    "错误：结果不正确。警告：结果可疑，但未证实有错。已接受：配置文件中列为已知问题的错误。跳过：该调用无法检查。",
  "Work that computes and has no verdict. A run with a gap is never called clean.":
    "进行了计算却没有得出结论的部分。有缺口的运行不会被判为正常。",
  "The bound is the largest error that rounding can explain in a correct kernel. An output that uses more than 100% of it is wrong.":
    "误差上界是正确的 kernel 因舍入可能产生的最大误差。误差超过上界的 100% 即为错误。",
  "The correct result, computed from the same inputs. For floating-point arithmetic it is computed in fp64.":
    "用相同输入算出的正确结果。浮点运算以 fp64 计算。",
  "Unit in the last place: the distance between two neighboring values of the output's dtype. Correct rounding errs by at most half a ULP.":
    "最小精度单位：输出 dtype 中相邻两个可表示值的间距。正确舍入的误差不超过半个 ULP。",
  "The largest error, divided by the root mean square of the tensor's expected values.":
    "最大误差除以该张量期望值的均方根。",
  "The error has no finite size: a NaN or an infinity is in the wrong place, or only zeros were expected.":
    "误差没有有限的大小：NaN 或无穷大的位置不对，或者期望值全为零。",
  "One place in a step where an operator is called with certain dtypes and shapes. Those of the checked steps are counted.":
    "一步之中以特定 dtype 和形状调用某个算子的一个位置。只统计被检查的步。",
  "How many of the module's calls were checked in the first checked step, out of all that it made in that step.":
    "在第一个被检查的步中，该模块的全部调用里有多少被检查。",
  "An operator with the dtypes, shapes and layouts of its arguments. Calls with one signature usually run the same kernel.":
    "算子及其参数的 dtype、形状和内存布局。签名相同的调用通常运行同一个 kernel。",
  "A part of a step in which calls are checked. It moves from step to step, so that checking stays cheap.":
    "一步之中进行检查的一段。窗口逐步移动，使检查的开销保持很低。",
  "Chosen to be checked. By default only some calls are, so that checking takes little of the run's time.":
    "被选中接受检查。默认只选取部分调用，使检查只占很少的运行时间。",
  "The most steps in a row in which one rank checked no call of this module, or of one module inside it.":
    "某个 rank 连续多少步没有检查该模块（或其某个子模块）的任何调用，取最大值。",
  "The way in which an output is judged. It depends on the operator and the dtype.":
    "判定一个输出的方法，取决于算子和 dtype。",
  "Every element must be within the error that rounding can explain, and the errors must have no common bias.":
    "每个元素的误差都必须在舍入可解释的范围内，且误差不能有系统性偏差。",
  "Every element must equal the expected value, since the operator does no arithmetic that rounds freely.":
    "每个元素都必须等于期望值，因为该算子不含可自由舍入的运算。",
  "The output must have the correct shape and dtype.":
    "输出的形状和 dtype 必须正确。",
  "The output passed only by the tolerance in your config.":
    "该输出只是依靠配置文件中的容差才通过。",
  "Each index must point at a correct value. If several values are equal, any of them is correct.":
    "每个下标都必须指向正确的值。多个值相等时，指向其中任何一个都正确。",
  "The product of the factors must give the input back.":
    "各因子相乘必须还原出输入。",
  "The random numbers must fit their distribution, and must not repeat.":
    "随机数必须符合其分布，且不能重复。",
  "Each rank must receive what the inputs of all ranks give.":
    "每个 rank 收到的结果必须与所有 rank 的输入相符。",
  "The call must not change this input, or the memory beside its output.":
    "调用不得修改这个输入，也不得修改输出之外的内存。",
  "The error must be within what other runs of the same work show.":
    "误差必须在同一计算的其他运行所显示的范围内。",
  "The call must use no memory that was freed, or that lies outside its tensors.":
    "调用不得使用已释放的内存，也不得访问其张量之外的内存。",
});
