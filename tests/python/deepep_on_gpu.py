"""DeepEP's interface in graphs, and among streams."""

import io

import mori
import torch
from deepep import EXPERTS, MOST, Batch, experts, is_in_place, open_buffer
from ranks import RANKS, raises, same


def replay_with_new_inputs(step, check):
    held, graph = Batch(MOST), torch.cuda.CUDAGraph()
    step(held)
    with torch.cuda.graph(graph):
        results = step(held)
    for _ in range(3):
        batch = Batch(MOST)
        for name in ("x", "ids", "weights"):
            getattr(held, name).copy_(getattr(batch, name))
        graph.replay()
        check(batch, *results)
        # An eager call between replays disturbs neither.
        check(batch, *step(batch))


def test_low_latency_in_a_graph():
    def step(batch):
        """Two batches in flight: one with hooks, and one on the communication stream."""
        first = batch.send(buffer, return_recv_hook=True)
        second = batch.send(buffer, async_finish=True)
        first[4]()
        inputs = (batch.ids, batch.weights)
        one, _, hook = buffer.low_latency_combine(
            experts(first[0]), *inputs, first[2], return_recv_hook=True
        )
        second[3].current_stream_wait()
        y = experts(second[0])
        two, event, _ = buffer.low_latency_combine(y, *inputs, second[2], async_finish=True)
        hook()
        event.current_stream_wait()
        return *second[:2], one, two

    def check(batch, rows, counts, *outs):
        batch.check_padded(rows, counts)
        for out in outs:
            batch.check_weighted(out)

    for nodes, masks in ((1, False), (1, True), (2, False)):
        with open_buffer(nodes, enable_shrink=masks) as buffer:
            replay_with_new_inputs(step, check)


def test_high_throughput_in_a_graph():
    def step(batch):
        x, ids, _, _, handle, _ = batch.dispatch(buffer, num_worst_tokens=RANKS * MOST)
        again = buffer.dispatch(batch.x * 2, handle)[0]
        out, _, event = buffer.combine(again, handle, async_finish=True)
        event.current_stream_wait()
        assert is_in_place(x) and is_in_place(again)
        return x, ids, out

    def check(batch, x, ids, out):
        same(x[(ids >= 0).any(1)], batch.received(0))
        batch.check_sum(out, 2)

    with open_buffer() as buffer:
        replay_with_new_inputs(step, check)
        batch = Batch(MOST)
        with torch.cuda.graph(torch.cuda.CUDAGraph()), raises(mori.Error, "once before it"):
            buffer.low_latency_dispatch(batch.x + 0, batch.ids, MOST, EXPERTS)


def test_graphs_with_memory_pools_of_their_own():
    """The first has two layers on two streams. The second's result outlasts the first's replay."""

    def layers():
        tables = [buffer.get_dispatch_layout(batch.ids, EXPERTS) for batch in batches[:2]]
        early, outs = buffer.capture(), []
        for batch, (_, _, by_expert, in_rank, _) in zip(batches[:2], tables, strict=True):
            inputs = (batch.x, None, None, None, in_rank, by_expert, batch.ids)
            x, *_, event = buffer.dispatch(
                *inputs, num_worst_tokens=worst, previous_event=early, async_finish=True
            )
            event.current_stream_wait()
            assert is_in_place(x)
            torch.cuda._sleep(100_000_000)
            outs.append(x.clone())
            del x
        return outs

    worst, batches = RANKS * MOST, [Batch(MOST) for _ in range(3)]
    with open_buffer() as buffer:
        layers()
        graphs = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[0]):
            outs = layers()
        with torch.cuda.graph(graphs[1]):
            outs.append(batches[2].dispatch(buffer, num_worst_tokens=worst)[0])
        graphs[1].replay()
        graphs[0].replay()
        for batch, out in zip(batches, outs, strict=True):
            same(out[: len(batch.received(0))], batch.received(0))
        del graphs, outs, out
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            layers()


def test_record_stream_keeps_a_result():
    with open_buffer() as buffer:
        first, second, side = Batch(MOST), Batch(MOST), torch.cuda.Stream()
        x = first.dispatch(buffer)[0]
        torch.save(x, io.BytesIO())
        place = x.data_ptr()
        with torch.cuda.stream(side):
            x.clone()
            torch.cuda._sleep(2_000_000_000)
            late = x.clone()
        x.record_stream(side)
        del x
        x = second.dispatch(buffer)[0]
        assert x.data_ptr() == place
        side.synchronize()
        same(late, first.received(0))


def test_a_dropped_result_is_not_overwritten_while_it_is_read():
    with open_buffer() as buffer:
        first, second = Batch(MOST), Batch(MOST)
        _, _, by_expert, in_rank, _ = buffer.get_dispatch_layout(second.ids, EXPERTS)
        x, *_, event = first.dispatch(buffer, async_finish=True)
        event.current_stream_wait()
        x.clone()
        early, place = buffer.capture(), x.data_ptr()
        torch.cuda._sleep(500_000_000)
        late = x.clone()
        del x
        inputs = (second.x, None, None, None, in_rank, by_expert, second.ids, second.weights)
        x, *_, event = buffer.dispatch(*inputs, previous_event=early, async_finish=True)
        event.current_stream_wait()
        assert x.data_ptr() == place
        same(x, second.received(0))
        same(late, first.received(0))
