"""Shows, with torch alone, when one CUDA dropout mask repeats random numbers of the mask before. Needs a GPU.

python benchmarks/dropout_overlap.py
"""

import torch
from torch.nn import functional

chip, generator = torch.cuda.get_device_properties(0), torch.cuda.default_generators[0]
threads = chip.multi_processor_count * chip.max_threads_per_multi_processor
print(torch.__version__, chip.name, "threads", threads)
for dtype in (torch.bfloat16, torch.float16, torch.float32):
    for count in (1 << 16, (1 << 16) + 4, *(threads * each for each in (4, 8, 12, 16, 20))):
        torch.manual_seed(0)
        ones, start = torch.ones(count, device="cuda", dtype=dtype), generator.get_offset()
        first = functional.dropout(ones, 0.5) != 0
        advance = generator.get_offset() - start
        second = functional.dropout(ones, 0.5) != 0
        # A row holds what one thread draws in one round of its loop.
        earlier, later = (mask[: count // 8 * 8].view(-1, 8) for mask in (first, second))
        last_round = earlier[(len(earlier) - 1) // threads * threads :]
        shifted = (last_round[:, 4:] == later[: len(last_round), :4]).float().mean()
        same_place = (first == second).float().mean()
        print(f"{dtype} {count}: offset +{advance}; agreement {shifted:.4f} shifted, {same_place:.4f} in place")
