"""usage: torchrun --nproc-per-node N job.py [PART OF A TEST'S NAME...]"""

import deepep
import ep
import epv2
import features
import gradients
import lifetimes
import masks
import mori
import nodes
import profiler
import ranks
import replacement
import symmetric
import torch.distributed as dist
import transfers

ranks.start()
modules = [symmetric, ep, features, masks, replacement, deepep, transfers]
modules += [epv2, gradients, lifetimes, nodes, profiler]
if ranks.DEVICE == "cuda":
    import deepep_on_gpu
    import on_gpu

    modules += [on_gpu, deepep_on_gpu]
mori.shmem.shmem_torch_process_group_init("default", device=ranks.DEVICE)
ranks.run(*modules)
mori.shmem.shmem_finalize()
dist.destroy_process_group()
