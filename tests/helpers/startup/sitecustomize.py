"""Makes the garbage collector run less often in the processes of the tests, so that they import torch faster."""

import gc

gc.set_threshold(50_000)
