import os
import socket
from unittest import mock

import mori
import torch
from moe import Step, make_op
from mori import shmem
from ranks import DEVICE, RANK, RANKS, all_to_all, gather, raises, same


def barrier_all():
    shmem.shmem_barrier_on_stream()
    shmem.shmem_synchronize()


def test_stores_to_peers_match_all_to_all():
    assert (shmem.shmem_mype(), shmem.shmem_npes()) == (RANK, RANKS)
    copies = shmem.mori_shmem_create_tensor_list_intra_node((RANKS, 33), torch.bfloat16, RANKS)
    rows = torch.randn(RANKS, 33).bfloat16().to(DEVICE)
    for peer, copy in enumerate(copies):
        assert copy.device == rows.device
        copy[RANK] = rows[peer]
    barrier_all()
    same(copies[RANK], torch.cat(all_to_all(rows.split(1))))
    shmem.mori_shmem_free_tensor(copies[RANK])
    with raises(ValueError, "not in the heap"):
        shmem.symm_mori_shmem_tensor(rows, 0)
    with raises(ValueError, "not contiguous"):
        shmem.symm_mori_shmem_tensor(copies[RANK].t(), 0)


def test_addresses():
    first, second = shmem.shmem_malloc(1000), shmem.shmem_malloc_align(alignment=4096, size=8)
    assert first % 256 == 0 and second % 4096 == 0 and len(set(gather(second - first))) == 1
    assert shmem.shmem_ptr_p2p(first, RANK, dest_pe=RANK) == first
    assert shmem.shmem_ptr_p2p(first, RANK, (RANK + 1) % RANKS) not in (0, first)
    assert shmem.shmem_ptr_p2p(8, RANK, 0) == 0
    assert shmem.shmem_malloc(1 << 50) == 0
    shmem.shmem_barrier_all()
    shmem.shmem_free(second)
    shmem.shmem_free(first)
    assert shmem.shmem_ext_malloc_with_flags(1000, 3) == first
    shmem.shmem_free(first)
    with raises(ValueError, "already free"):
        shmem.shmem_free(first)
    with raises(ValueError, "allocates"):
        shmem.shmem_malloc(256 + RANK)
    with raises(ValueError, "size is -1"):
        shmem.shmem_malloc(-1)
    with raises(ValueError, "dest_pe"):
        shmem.shmem_ptr_p2p(first, RANK, RANKS)
    assert shmem.shmem_buffer_register(first, 8) == shmem.shmem_buffer_deregister(first, 8) == 0
    local = torch.ones(8, device=DEVICE)
    assert shmem.shmem_buffer_register(local.data_ptr(), local.nbytes) == 0
    assert shmem.shmem_ptr_p2p(local.data_ptr(), RANK, 0) == 0
    with raises(ValueError, "ptr is 0"):
        shmem.shmem_buffer_register(0, 8)
    with raises(NotImplementedError, "flags"):
        shmem.shmem_ext_malloc_with_flags(8, 1)


def test_every_way_to_start():
    op = make_op()
    with raises(ValueError, "no process group is registered as 'other'"):
        shmem.shmem_torch_process_group_init("other")
    with raises(mori.Error, "other ranks"):
        shmem.shmem_mpi_init()
    assert shmem.shmem_finalize() == 0
    with raises(mori.Error, "not running"):
        shmem.shmem_mype()
    with raises(mori.Error, "was closed"):
        op.dispatch(*Step().inputs)

    unique_id = gather(shmem.shmem_get_unique_id() if RANK == RANKS - 1 else None)[-1]
    flags, backwards = shmem.MORI_SHMEM_INIT_WITH_UNIQUEID, RANKS - 1 - RANK
    with raises(ValueError, "128 bytes"):
        shmem.shmem_init_attr(flags, RANK, RANKS, unique_id[1:])
    with raises(NotImplementedError, "MPI"):
        shmem.shmem_init_attr(shmem.MORI_SHMEM_INIT_WITH_MPI_COMM, RANK, RANKS, unique_id)
    assert shmem.shmem_init_attr(flags, backwards, RANKS, unique_id, device=DEVICE) == 0
    assert shmem.shmem_mype() == backwards
    shmem.shmem_finalize()

    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with mock.patch.dict(os.environ, MORI_BOOTSTRAP_PORT=str(gather(port)[0])):
        assert shmem.shmem_mpi_init(device=DEVICE) == 0 and shmem.shmem_mype() == RANK
    shmem.shmem_finalize()

    groups = [torch.distributed.new_group(list(range(half, RANKS, 2))) for half in (0, 1)]
    torch._C._distributed_c10d._register_process_group("half", groups[RANK % 2])
    shmem.shmem_torch_process_group_init("half", device=DEVICE)
    assert (shmem.shmem_mype(), shmem.shmem_npes()) == (RANK // 2, RANKS // 2)
    shmem.shmem_finalize()
    shmem.shmem_torch_process_group_init("default", device=DEVICE)
