"""DeepEP's interface, against results that are worked out from every rank's inputs."""

import contextlib
import os
import signal
import time
import warnings
from unittest import mock

import mori
import torch
import torch.distributed as dist
from formats import E4M3, quantise
from mori.deep_ep import Buffer, Config
from ranks import DEVICE, RANK, RANKS, gather, raises, same

HIDDEN, LOCAL, TOP_K, MOST = 1024, 3, 4, 12
EXPERTS = LOCAL * RANKS


@contextlib.contextmanager
def open_buffer(nodes=1, timeout=60, **options):
    variables = dict(MORI_SHMEM_TRANSPORT="tcp", MORI_SHMEM_TIMEOUT=str(timeout))
    with mock.patch.dict(os.environ, variables):
        buffer = Buffer(dist.group.WORLD, device=DEVICE, ranks_per_node=RANKS // nodes, **options)
        yield buffer
    buffer.destroy()


class Batch:
    """Small whole numbers, which add up alike in any order. Some slots are empty."""

    def __init__(self, tokens=None, hidden=HIDDEN):
        tokens = (MOST, 7, 0, 3)[RANK % 4] if tokens is None else tokens
        x = torch.randint(-2, 3, (tokens, hidden)).bfloat16()
        ids = torch.rand(tokens, EXPERTS).argsort()[:, :TOP_K]
        ids = torch.where(torch.rand(ids.shape) < 0.2, -1, ids).contiguous()
        weights = torch.randint(1, 4, ids.shape).float()
        self.every = gather((x, ids, weights))
        self.x, self.ids, self.weights = (each.to(DEVICE) for each in (x, ids, weights))
        self.in_rank = (ids[:, :, None] // LOCAL == torch.arange(RANKS)).any(1)

    def received(self, item):
        return torch.cat([each[item][(each[1] // LOCAL == RANK).any(1)] for each in self.every])

    def of_expert(self, local):
        return [x[(ids == RANK * LOCAL + local).any(1)] for x, ids, _ in self.every]

    def dispatch(self, buffer, x=None, **options):
        by_rank, by_node, by_expert, in_rank, _ = buffer.get_dispatch_layout(self.ids, EXPERTS)
        options = dict(topk_idx=self.ids, topk_weights=self.weights) | options
        x = self.x if x is None else x
        return buffer.dispatch(x, None, by_rank, by_node, in_rank, by_expert, **options)

    def check_sum(self, out, factor=1):
        same(out.cpu() + 0, self.x.cpu() * factor * self.in_rank.sum(1, keepdim=True) + 0)

    def send(self, buffer, **options):
        options = dict(use_fp8=False) | options
        return buffer.low_latency_dispatch(self.x, self.ids, MOST, EXPERTS, **options)

    def check_padded(self, rows, counts):
        for local in range(LOCAL):
            wanted = torch.cat(self.of_expert(local))
            assert counts[local] == len(wanted)
            same(rows[local, : len(wanted)], wanted)

    def check_weighted(self, out, ids=None, without=()):
        """Of what experts() makes."""
        ids = (self.ids if ids is None else ids).cpu()
        gains = self.weights.cpu() * (ids % 3 + 1) * (ids >= 0)
        for rank in without:
            gains *= ids // LOCAL != rank
        same(out.cpu() + 0, (self.x.cpu() * gains.sum(1, keepdim=True)).bfloat16() + 0)


def experts(rows):
    numbers = RANK * LOCAL + torch.arange(LOCAL, device=DEVICE)
    return rows * (numbers % 3 + 1)[:, None, None]


def test_high_throughput():
    for nodes in (1, 2):
        with open_buffer(nodes) as buffer:
            batch = Batch()
            *tables, event = buffer.get_dispatch_layout(batch.ids, EXPERTS, buffer.capture(), True)
            event.current_stream_wait()
            by_node = batch.in_rank.view(-1, nodes, RANKS // nodes).any(2).sum(0)
            by_expert = torch.bincount(batch.ids.cpu().flatten() + 1, minlength=EXPERTS + 1)[1:]
            wanted = (batch.in_rank.sum(0).int(), by_node.int(), by_expert.int(), batch.in_rank)
            assert (tables[1] is None) == (nodes == 1)
            for got, table in zip(tables, wanted, strict=True):
                same(table if got is None else got, table)

            x, ids, weights, counts, handle, event = batch.dispatch(
                buffer, expert_alignment=4, async_finish=True, config=Config(8)
            )
            event.current_stream_wait()
            local = batch.received(1) - RANK * LOCAL
            local[(local < 0) | (local >= LOCAL)] = -1
            same(x, batch.received(0))
            same(ids, local)
            same(weights, batch.received(2) * (local >= 0))
            exact = [int((local == expert).sum()) for expert in range(LOCAL)]
            assert counts == [-(-count // 4) * 4 for count in exact]

            bias = (torch.ones_like(batch.x), batch.x)
            out, sums, _ = buffer.combine(x * 2, handle, weights, bias)
            batch.check_sum(out - 1 - batch.x, 2)
            same(sums, batch.weights * (batch.ids >= 0))

            plain = batch.dispatch(buffer, topk_idx=None, topk_weights=None)
            assert plain[1:4] == (None, None, exact)
            same(plain[0], x)
            batch.check_sum(buffer.combine(x, plain[4])[0])


def test_a_handle_takes_other_rows_and_scales():
    with open_buffer() as buffer:
        batch = Batch()
        handle = batch.dispatch(buffer)[4]
        same(buffer.dispatch(-batch.x, handle)[0], -batch.received(0))
        for form in ("f32", "e8m0"):
            codes, scales = (each.to(DEVICE) for each in quantise(batch.x, E4M3, 128, form))
            wanted = quantise(batch.received(0), E4M3, 128, form)
            by_column = (codes, scales.mT.contiguous().mT)
            for got in buffer.dispatch(by_column, handle)[0], batch.dispatch(buffer, by_column)[0]:
                same(got[0], wanted[0])
                same(got[1], wanted[1])
        batch.check_sum(buffer.combine(batch.received(0).to(DEVICE), handle)[0])


def test_results_outlast_later_calls_growth_and_the_buffer():
    with open_buffer() as buffer:
        # The pool holds only some of these, and the last makes the buffer grow.
        batches = [Batch(tokens, 64) for tokens in (100, 100, 128, 20, 128, 129 + RANK)]
        kept = [batch.dispatch(buffer) for batch in batches]
        assert {is_in_place(each[0]) for each in kept} == {True, False}
        for batch, (x, *_, handle, _) in zip(batches, kept, strict=True):
            batch.check_sum(buffer.combine(x, handle)[0])
        parts = [each[0][:, 1:] for each in kept]
        del kept, x, handle
        # A result that is dropped gives its place back.
        del parts[-1], batches[-1]
        assert len({batch.dispatch(buffer)[0].data_ptr() for _ in range(3)}) == 1
    for batch, part in zip(batches, parts, strict=True):
        same(part.contiguous(), batch.received(0)[:, 1:].contiguous())


def test_a_fixed_number_of_rows():
    with open_buffer() as buffer:
        batch, worst = Batch(), RANKS * MOST
        x, ids, weights, counts, handle, _ = batch.dispatch(buffer, num_worst_tokens=worst)
        came = len(batch.received(0))
        assert (len(x), len(ids), len(weights), counts) == (worst, worst, worst, [])
        same(x[:came], batch.received(0))
        assert (ids[came:] == -1).all() and (ids[:came] >= 0).any(1).all()
        batch.check_sum(buffer.combine(x, handle)[0])
        batch = Batch(MOST)
        batch.dispatch(buffer, num_worst_tokens=1)[0].cpu()
        with raises(mori.Error, "more than there was room for"):
            batch.dispatch(buffer)


@contextlib.contextmanager
def as_if_captured(pool, living=()):
    """The calls choose their places as for a graph with this memory pool, and run at once."""
    pools = mock.patch("mori.deep_ep._pool.memory_pools", return_value=(pool, {pool, *living}))
    with pools, mock.patch("mori._tensors.capturing", return_value=True):
        yield


def is_in_place(x):
    return hasattr(x.untyped_storage(), "mori_lease")


def test_the_places_of_a_graphs_rows():
    def send(batch, worst=RANKS * 200):
        x = batch.dispatch(buffer, num_worst_tokens=worst)[0]
        assert len(x) == worst
        return x

    def check(batch, x):
        same(x[: len(batch.received(0))], batch.received(0))

    for nodes in (1, 2):
        with open_buffer(nodes) as buffer:
            batches = [Batch(hidden=64) for _ in range(4)]
            assert is_in_place(send(batches[0]))
            with as_if_captured(1):
                kept = [send(batch) for batch in batches[:3]]
            assert list(map(is_in_place, kept)) == [True, True, False]
            eager = [send(batches[3]) for _ in range(2)]
            for batch, x in zip(batches[:3] + batches[3:] * 2, kept + eager, strict=True):
                check(batch, x)
            del kept, eager, x
            for pool, living, worst, stays in (
                (1, (), RANKS * 200, True),
                (1, (), RANKS * 300, False),
                # The first graph's replay would overwrite the second's result, and the reverse.
                (2, (1,), RANKS * 200, False),
                (1, (2,), RANKS * 200, False),
                (3, (), RANKS * 200, True),
            ):
                with as_if_captured(pool, living):
                    x = send(batches[0], worst)
                assert is_in_place(x) == stays, (pool, living, worst)
                check(batches[0], x)
                del x
            with as_if_captured(3), raises(mori.Error, "dispatch counts"):
                held = [send(batches[0])][:RANK]
                send(batches[1]).cpu()
                send(batches[1])
            for x in held:
                check(batches[0], x)


def test_a_rank_that_receives_nothing_and_holds_nothing():
    with open_buffer() as buffer:
        for tokens in (0, MOST, 200):
            batch = Batch(tokens, 128)
            batch.ids = batch.ids.clamp(max=0)
            scales = torch.ones(tokens, 1, device=DEVICE)
            (x, got), *_, handle, _ = batch.dispatch(buffer, (batch.x, scales))
            assert len(x) == len(got) and (RANK == 0 or not len(x))
            out = buffer.combine(x, handle)[0]
            same(out + 0, batch.x * (batch.ids == 0).any(1, keepdim=True) + 0)
            if RANK:
                del x, handle


def test_gradients_through_a_function():
    class Send(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weights):
            got = batch.dispatch(buffer, x, topk_weights=weights)
            context.handle = got[4]
            return got[0], got[2]

        @staticmethod
        def backward(context, rows, weights):
            return buffer.combine(rows.contiguous(), context.handle, weights.contiguous())[:2]

    with open_buffer() as buffer:
        batch = Batch()
        x = batch.x.clone().requires_grad_()
        rows, weights = Send.apply(x, batch.weights.clone().requires_grad_())
        (rows.mul_(rows.detach().clone()).sum() + weights.mul_(2).sum()).backward()
        batch.check_sum(x.grad)


def test_overwritten_low_latency_results_do_not_pass_for_their_own():
    with open_buffer() as buffer:
        batch, gain = Batch(), torch.ones((), device=DEVICE, requires_grad=True)
        for keeps in (True, False):
            rows, counts, handle, _, _ = batch.send(buffer)
            loss = (rows[0, :1] * gain).sum()
            buffer.low_latency_combine(rows, batch.ids, batch.weights, handle)
            kept = (rows, counts) if keeps else ()
            del rows, counts
            with torch.inference_mode():
                whole_round(buffer, Batch())
            assert not any(each.numel() for each in kept)
            with raises(RuntimeError, "modified by an inplace operation"):
                loss.backward()


def test_low_latency_formats():
    # It guesses another number of slots, so what it reserves must be freed again.
    hint = Buffer.get_low_latency_rdma_size_hint(MOST, HIDDEN, RANKS, EXPERTS)
    for nodes in (1, 2):
        with open_buffer(nodes, low_latency_mode=True, num_rdma_bytes=hint) as buffer:
            (reserved,) = buffer._job.world.annexes
            batch, totals = Batch(), torch.zeros(LOCAL, dtype=torch.int32, device=DEVICE)
            for form in ("f32", "pow2", "e8m0"):
                (codes, scales), counts, handle, event, _ = batch.send(
                    buffer,
                    use_fp8=True,
                    round_scale=form != "f32",
                    use_ue8m0=form == "e8m0",
                    async_finish=True,
                    cumulative_local_expert_recv_stats=totals,
                )
                event.current_stream_wait()
                words, rows = HIDDEN // (512 if form == "e8m0" else 128), RANKS * MOST
                # As DeepGEMM checks them.
                assert scales.shape == (LOCAL, rows, words)
                assert scales.stride() == (rows * words, 1, rows)
                for local, count in enumerate(counts.tolist()):
                    parts = batch.of_expert(local)
                    wanted = quantise(torch.cat(parts), E4M3, 128, form)
                    same(codes[local, :count], wanted[0])
                    same(scales[local, :count].contiguous(), wanted[1].view(scales.dtype))
                    assert (handle[1][local] & 0xFFFFFFFF).tolist() == list(map(len, parts))
            same(totals, counts * 3)
            assert reserved not in buffer._job.world.annexes


def test_two_batches_in_flight():
    for nodes, masks in ((1, False), (2, False), (1, True), (2, True)):
        with open_buffer(nodes, enable_shrink=masks) as buffer:
            for zero_copy in (False, True):
                batches = Batch(), Batch(5)
                sent = [batch.send(buffer, return_recv_hook=True) for batch in batches]
                with raises(mori.Error, "2 batches are in flight"):
                    batches[0].send(buffer)
                returned = []
                if zero_copy:
                    batches, sent = batches[::-1], sent[::-1]
                for batch, (rows, counts, handle, _, hook) in zip(batches, sent, strict=True):
                    hook()
                    y = experts(rows)
                    if zero_copy:
                        buffer.get_next_low_latency_combine_buffer(handle).copy_(y)
                        y.zero_()
                    # Combine goes by the ids that it is given, in any order.
                    batch.ids, batch.weights = batch.ids.flip(1), batch.weights.flip(1)
                    batch.ids[:, 0] = -1
                    inputs = (y, batch.ids, batch.weights, handle)
                    options = dict(zero_copy=zero_copy, return_recv_hook=True)
                    returned.append(buffer.low_latency_combine(*inputs, **options))
                    batch.check_padded(rows, counts)
                    rows.set_()  # as SGLang does
                order = -1 if masks else 1
                for batch, (out, _, hook) in list(zip(batches, returned, strict=True))[::order]:
                    hook()
                    batch.check_weighted(out)
                with raises(mori.Error, "has run already"):
                    hook()


def masked(buffer):
    marks = torch.full((RANKS,), 7, dtype=torch.int32, device=DEVICE)
    buffer.low_latency_query_mask_buffer(marks)
    return marks.nonzero().flatten().tolist()


def whole_round(buffer, batch, without=()):
    rows, _, handle, _, _ = batch.send(buffer)
    out = buffer.low_latency_combine(experts(rows), batch.ids, batch.weights, handle)[0]
    batch.check_weighted(out, without=without)


def test_masking_a_rank_and_taking_it_back():
    for nodes in (1, 2):
        with open_buffer(nodes, enable_shrink=True) as buffer:
            batches = Batch(), Batch(), Batch()
            whole_round(buffer, batches[0])
            # It stops between dispatch and combine, so its rows lie among the others'.
            rows, _, handle, _, _ = batches[1].send(buffer)
            rows.cpu()
            dist.barrier()
            if RANK != 1:
                start, batch = time.monotonic(), batches[1]
                buffer.low_latency_update_mask_buffer(1, True)
                assert masked(buffer) == [1]
                inputs = (experts(rows), batch.ids, batch.weights, handle)
                batch.check_weighted(buffer.low_latency_combine(*inputs)[0], without=[1])
                whole_round(buffer, batches[2], without=[1])
                assert masked(buffer) == [1] and time.monotonic() - start < 30
                with raises(NotImplementedError, "cannot be unmasked alone"):
                    buffer.low_latency_update_mask_buffer(1, False)
            buffer.low_latency_clean_mask_buffer()
            assert masked(buffer) == []
            whole_round(buffer, batches[2])


def test_a_rank_that_has_failed_stays_out_until_the_mask_is_cleaned():
    with open_buffer(enable_shrink=True) as buffer:
        batch = Batch(MOST)
        _, counts, _, _, hook = batch.send(buffer, use_fp8=RANK == 1, return_recv_hook=True)
        with contextlib.suppress(mori.Error):
            hook()
        counts.cpu()
        assert RANK in masked(buffer)
        with raises(mori.Error, "dispatch counts"):
            batch.send(buffer)
        buffer.low_latency_clean_mask_buffer()
        whole_round(buffer, batch)


def test_refusals():
    with open_buffer() as buffer:
        batch = Batch(MOST)
        x, ids, weights = batch.x, batch.ids, batch.weights
        rows, _, stale, _, _ = batch.send(buffer)
        buffer.low_latency_combine(rows, ids, weights, stale)
        rows, _, handle, _, _ = batch.send(buffer)
        inputs, wants = (rows, ids, weights, handle), x.clone().requires_grad_()
        with raises(mori.Error, "a later low_latency_dispatch"):
            buffer.low_latency_combine(*inputs[:3], stale)
        for option in ("use_logfmt", "overlap"):
            with raises(NotImplementedError, option):
                buffer.low_latency_combine(*inputs, **{option: True})
        with raises(NotImplementedError, "use_nvfp4"):
            batch.send(buffer, use_nvfp4=True)
        with raises(TypeError, "use_int8"):
            batch.send(buffer, use_int8=True)
        with raises(ValueError, "needs round_scale"):
            batch.send(buffer, use_fp8=True, use_ue8m0=True)
        with raises(ValueError, rf"topk_weights has shape \[1, 4\]; expected \[{MOST}, 4\]"):
            buffer.low_latency_combine(rows, ids, weights[:1], handle)
        with raises(ValueError, "at most 2 tokens"):
            buffer.low_latency_dispatch(x, ids, 2, EXPERTS)
        with raises(mori.Error, "x needs a gradient"):
            buffer.low_latency_dispatch(wants, ids, MOST, EXPERTS)
        with raises(mori.Error, "x needs a gradient"):
            batch.dispatch(buffer, wants)
        with raises(TypeError, "not from this buffer's dispatch"):
            buffer.combine(x, handle)
        with raises(mori.Error, "enable_shrink"):
            masked(buffer)
        with raises(ValueError, "differ in bytes in a row"):
            batch.dispatch(buffer, x.float() if RANK else x)
        _, _, by_expert, in_rank, _ = buffer.get_dispatch_layout(ids, EXPERTS)
        with raises(ValueError, "does not agree with their ids"):
            buffer.dispatch(x, None, None, None, ~in_rank, by_expert, ids, weights)
        # Its low half is an expert's number.
        batch.ids = torch.where(ids < 0, ids, ids + (1 << 32))
        got = batch.dispatch(buffer)
        assert not len(got[0])
        with raises(ValueError, "ids were neither -1 nor"):
            buffer.combine(got[0], got[4])
    with raises(mori.Error, "destroy"):
        batch.send(buffer)
    assert not rows.numel()


class OneId:
    """Enough of an mpi4py communicator for a process that knows rank 0's id already."""

    def __init__(self, unique_id):
        self.Get_rank, self.Get_size = lambda: RANK, lambda: RANKS
        self.allgather = lambda _: [unique_id]


def test_going_on_without_a_killed_rank():
    """torchrun would end a job that lost a rank, so the victim is a child of that rank."""
    for nodes in (1, 2) if DEVICE == "cpu" and RANKS > 2 else ():
        batch, victim, unique_id = Batch(), RANKS - 1, gather(mori.shmem.shmem_get_unique_id())[0]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            child = os.fork() if RANK == victim else None
        if not child:
            with mock.patch.dict(os.environ, MORI_SHMEM_TRANSPORT="tcp"):
                options = dict(device=DEVICE, ranks_per_node=RANKS // nodes, enable_shrink=True)
                try:
                    buffer = Buffer(None, comm=OneId(unique_id), **options)
                    whole_round(buffer, batch)
                    time.sleep(120 if child == 0 else 0)
                finally:
                    if child == 0:
                        os._exit(1)
        dist.barrier()
        if child:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        dist.barrier()
        if not child:
            whole_round(buffer, batch, without=[victim])
            assert masked(buffer) == [victim]
        dist.barrier()
        if not child:
            buffer.low_latency_clean_mask_buffer()
            assert masked(buffer) == []
        dist.barrier()
        if not child:
            buffer.low_latency_update_mask_buffer(victim, True)
            whole_round(buffer, batch, without=[victim])
            assert masked(buffer) == [victim]
        dist.barrier()
        if not child:
            buffer.destroy()
