"""Quantising dispatch, the layouts by expert and combine's wires, with every other option."""

import itertools
import random

import mori
import torch
from formats import E4M3, E8M0, FNUZ, FP4, dequantise, quantise
from moe import EXPERTS, HIDDEN, TOKENS, TOP_K, Step, answers, make_op
from mori.ops import EpDispatchCombineKernelType as Kernel
from nodes import two_nodes
from ranks import DEVICE, RANK, RANKS, raises, same

# dispatch_quant_type, the codes' type, the block, the scales' format, hidden
FORMATS = [
    ("none", torch.bfloat16, 0, None, 2880),
    ("fp8_blockwise", E4M3, 128, "f32", 384),
    ("fp8_blockwise", FNUZ, 128, "f32", 256),
    ("fp8_blockwise", FNUZ, 128, "pow2", 384),
    ("fp8_blockwise", E4M3, 128, "e8m0", 640),
    ("mxfp8", E4M3, 32, "e8m0", 2880),
    ("mxfp8", FNUZ, 32, "e8m0", 96),
    ("mxfp4", FP4, 32, "e8m0", 2880),
]
LAYOUTS = ["flat", "expert", "padded"]
# The most that one rounding moves a value, as a share of the largest in its row.
WIRES = {"none": 2**-8, "fp8_blockwise": 2**-4, "fp4_blockwise": 1 / 6}
ALIGNMENT, EXPERT_ROWS = 8, RANKS * TOKENS + 1
_seeded = torch.Generator().manual_seed(1)
UP = torch.randn(RANKS * EXPERTS, 2880, 8, generator=_seeded) / 16
DOWN = torch.randn(RANKS * EXPERTS, 8, 2880, generator=_seeded)


def expert(number, x):
    width = x.shape[1]
    return torch.tanh(x @ UP[number, :width]) @ DOWN[number, :, :width]


def weighted(x, weights, ids, numbers):
    """Each of those experts' share of the dense layer."""
    return torch.stack([(weights * (ids == e)).sum(1, True) * expert(e, x) for e in numbers])


def raw(tensor, dims):
    """A copy on the CPU, as [rows, bytes]."""
    plain = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    dense = plain.to("cpu", copy=True, memory_format=torch.contiguous_format)
    return dense.flatten(0, dims - 1).view(torch.uint8)


class Layer:
    """An MoE layer on an op, whose every step is checked."""

    def __init__(self, format, layout, scale_layout="row", **more):
        name, self.dtype, self.block, self.scale_format, self.hidden = format
        self.layout, self.by_column, self.dims = layout, scale_layout == "column", 1
        if layout == "expert":
            more["expert_alignment"] = ALIGNMENT
        elif layout == "padded":
            more["expert_rows"], self.dims = EXPERT_ROWS, 2
        self.op = make_op(
            hidden_dim=self.hidden,
            max_token_type_size=2,
            dispatch_quant_type=name,
            dispatch_quant_dtype=self.dtype if self.dtype in (E4M3, FNUZ) else None,
            scale_format=self.scale_format,
            layout=layout,
            scale_layout=scale_layout,
            **more,
        )

    def step(self, tokens):
        step = Step(tokens, width=self.hidden)
        # Blocks of many magnitudes, and one of zeros.
        step.x *= torch.randint(-6, 3, (self.hidden // 32,)).exp2().repeat_interleave(32).to(step.x)
        step.x[:1, :128] = 0
        return step

    def places(self, step):
        """For each local expert, or for them all: its rows, and which arrivals belong there."""
        op, ids, places, start = self.op, step.received(step.ids), [], 0
        if self.layout == "flat":
            assert op.local_expert_offsets is None
            return [(range(RANK * EXPERTS, (RANK + 1) * EXPERTS), slice(step.count), slice(None))]
        for local, number in enumerate(range(RANK * EXPERTS, (RANK + 1) * EXPERTS)):
            chosen = (ids == number).any(1)
            count = int(chosen.sum())
            assert (op.local_expert_offsets[local], op.local_expert_count[local]) == (start, count)
            places.append(([number], slice(start, start + count), chosen))
            start += EXPERT_ROWS if self.layout == "padded" else count + -count % ALIGNMENT
        assert op.local_expert_offsets[EXPERTS] == start
        return places

    def check_scales(self, got, sent):
        width, rows = sent.shape[1], got.shape[-2]
        if not self.by_column:
            assert (got.dtype, got.shape[-1], got.is_contiguous()) == (sent.dtype, width, True)
            return
        words = (torch.int32, -(-width // 4)) if sent.dtype is E8M0 else (sent.dtype, width)
        assert (got.dtype, got.shape[-1]) == words
        assert got.stride()[-2:] == (1, rows + -rows % 4) and got.data_ptr() % 16 == 0

    def experts(self, step, results):
        """Checks what arrived, bit for bit. Gives combine's input, and x as the experts see it."""
        sent = [step.x.cpu(), step.weights.cpu(), None, step.ids.cpu()]
        if self.block:
            sent[0], sent[2] = quantise(step.x, self.dtype, self.block, self.scale_format)
            self.check_scales(results[2], sent[2])
        assert results[0].dtype is self.dtype and (results[2] is None) == (not self.block)
        rows = results[0].shape[:-1]
        assert self.layout != "padded" or rows == (EXPERTS, EXPERT_ROWS)
        arrived = [None if each is None else step.received(each) for each in sent]
        got = [None if each is None else raw(each, self.dims) for each in results[:4]]
        x = dequantise(arrived[0], arrived[2]) if self.block else arrived[0].float()
        y, total = torch.full((rows.numel(), self.hidden), torch.nan), 0
        for numbers, place, chosen in self.places(step):
            for mine, theirs in zip(got, arrived, strict=True):
                if theirs is not None:
                    wanted = theirs.view(torch.uint8)[chosen]
                    same(mine[place, : wanted.shape[1]], wanted)
            total += len(x[chosen])
            if self.layout == "flat":
                y[place] = weighted(x, arrived[1], arrived[3], numbers).sum(0)
            else:
                y[place] = expert(numbers[0], x[chosen])
        assert int(results[4]) == total
        seen = dequantise(sent[0], sent[2]) if self.block else sent[0].float()
        return y.bfloat16().view(*rows, -1).to(DEVICE), seen

    def check_output(self, step, out, seen):
        shares = weighted(seen, step.weights.cpu(), step.ids.cpu(), range(RANKS * EXPERTS))
        error = (out[: step.tokens].cpu() - shares.sum(0)).abs()
        # Rows are rounded to bf16 and to the wire, and so are the nodes' sums.
        roundings = 2 * WIRES[self.op.config.quant_type] + 3 * WIRES["none"]
        assert (error <= roundings * shares.abs().amax(2, True).sum(0) + 1e-4).all(), error.max()

    def run(self, tokens, keeps_routing=False):
        op, step, kept = self.op, self.step(tokens), {}
        results = op.dispatch_send(*step.inputs, return_routing=keeps_routing)
        op.dispatch_recv()
        y, seen = self.experts(step, results)
        if keeps_routing:
            kept = {"routing": results[5]}
            op.dispatch_send(*self.step(3).inputs)
            op.dispatch_recv()
        if not op.config.use_external_inp_buf:
            op.get_registered_combine_input_buffer(y.dtype).copy_(y)
        out, _ = op.combine_send(y, None, step.ids, **kept)
        op.combine_recv()
        self.check_output(step, out, seen)
        if keeps_routing:
            results = op.dispatch_send(*step.inputs[:3], torch.zeros_like(step.ids), **kept)
            op.dispatch_recv()
            self.experts(step, results)


def run_drawn(seed, pairs, **fixed):
    """Every rank draws the same options for each pair of a format and a layout."""
    draw = random.Random(seed).choice
    for turn, (format, layout) in enumerate(pairs):
        wire = draw(["none", *WIRES])
        options = dict(
            scale_layout=draw(["row", "column"]),
            kernel_type=draw([Kernel.AsyncLL, Kernel.InterNodeV1]),
            mask_late_ranks=draw([False, True]),
            quant_type=wire,
            use_external_inp_buf=wire != "none" or draw([False, True]),
        )
        try:
            layer = Layer(format, layout, **options | fixed)
            layer.run((TOKENS, 7, 0, 17)[(RANK + turn) % 4], keeps_routing=draw([False, True]))
        except Exception as error:
            raise AssertionError(f"{format} {layout} {options} {fixed}") from error


def test_every_format_in_every_layout():
    run_drawn(1, itertools.product(FORMATS, LAYOUTS))


def test_formats_and_layouts_on_every_path():
    layouts = itertools.cycle(LAYOUTS)
    with two_nodes():
        for seed, path in enumerate(["relay", "direct"]):
            run_drawn(seed, zip(FORMATS, layouts, strict=False), path=path)
    with two_nodes(MORI_ENABLE_RAIL_ONLY="1"):
        run_drawn(3, zip(FORMATS, layouts, strict=False))
        if RANKS > 2:
            with raises(mori.Error, "direct path .* MORI_ENABLE_RAIL_ONLY"):
                make_op(path="direct")


def test_a_call_chooses_its_own_quantisation():
    op = make_op(dispatch_quant_type="fp8_blockwise", scale_dim=8, dispatch_quant_dtype=E4M3)
    step = Step(scales=(8, torch.uint8))
    for call, format in (
        ({}, (E4M3, 128, "f32")),
        ({"scale_format": "e8m0"}, (E4M3, 128, "e8m0")),
        ({"quant_type": "mxfp4"}, (FP4, 32, "e8m0")),
    ):
        rows, _, scales, _, _ = op.dispatch(step.x, None, None, step.ids, **call)
        for got, sent in zip((rows, scales), quantise(step.x, *format), strict=True):
            assert got.dtype is sent.dtype
            same(raw(got, 1)[: step.count], step.received(sent).view(torch.uint8))
        step.check_dispatch(op.dispatch(*step.inputs, quant_type="none"))


def test_given_scales_arrive_by_column():
    for dtype, count, words in ((torch.float32, 3, torch.float32), (E8M0, 12, torch.int32)):
        op, step = make_op(scale_dim=12, scale_layout="column"), Step(scales=(count, dtype))
        scales = op.dispatch(*step.inputs)[2]
        assert scales.stride() == (1, RANKS * TOKENS)
        same(scales[: step.count].contiguous(), step.received(step.scales).view(words))


def test_the_3d_calls_give_the_same_in_the_padded_layout():
    step = Step()
    codes = step.received(RANK * RANKS * TOKENS + torch.arange(step.tokens).int()[:, None])
    wanted = [step.received(each) for each in quantise(step.x, FNUZ, 32, "e8m0")]
    ids, y = step.received(step.ids), answers(EXPERTS * RANKS * TOKENS, torch.float32)
    outs, y = [], y.view(EXPERTS, -1, HIDDEN)
    for layout, external in itertools.product(["flat", "padded"], [True, False]):
        op = make_op(
            layout=layout,
            use_external_inp_buf=external,
            dispatch_quant_type="mxfp8",
            dispatch_quant_dtype=FNUZ,
        )
        x, counts, origins, _, scales = op.dispatch_standard_moe(*step.inputs, return_scales=True)
        assert (x.shape, origins.shape) == (y.shape, y.shape[:2])
        same(counts, step.expert_counts())
        for local, count in enumerate(counts.tolist()):
            chosen = (ids == RANK * EXPERTS + local).any(1)
            same(origins[local, :count], codes[chosen, 0])
            for got, sent in zip((x, scales), wanted, strict=True):
                same(got[local, :count].view(torch.uint8), sent.view(torch.uint8)[chosen])
        outs.append(op.combine_standard_moe(y, None, step.ids)[0][: step.tokens].clone())
        x, _, _, received, _ = op.dispatch(*step.inputs)
        assert len(op.convert_dispatch_output(x, received)) == 4
        same(op.combine(op.convert_combine_input(y), None, step.ids)[0][: step.tokens], outs[-1])
        torch.testing.assert_close(outs[-1], outs[0])


def test_weights_are_summed_for_each_expert():
    for layout in LAYOUTS[1:]:
        op, step = make_op(layout=layout), Step()
        rows, weights, *_ = op.dispatch(*step.inputs)
        wanted = step.weights * (step.ids >= 0).sum(1, keepdim=True)
        for given in (weights, step.weights):
            torch.testing.assert_close(op.combine(rows, given, step.ids)[1][: step.tokens], wanted)


def test_bad_options_are_named():
    mx = {"dispatch_quant_type": "mxfp8"}
    for change, kind, pattern in (
        ({"path": "rail"}, ValueError, "path is 'rail'"),
        ({"layout": "3d"}, ValueError, "layout is '3d'"),
        ({"scale_layout": "col"}, ValueError, "scale_layout is 'col'"),
        ({"dispatch_quant_type": "fp8"}, ValueError, "dispatch_quant_type is 'fp8'"),
        ({"dispatch_quant_dtype": torch.int8}, TypeError, "dispatch_quant_dtype is torch.int8"),
        ({"scale_format": "pow2"}, ValueError, "scale_format is 'pow2'"),
        (mx | {"scale_format": "f32"}, ValueError, "scale_format is 'f32'"),
        (mx | {"scale_dim": 7}, ValueError, "set scale_dim=8 and scale_type_size=1"),
        (mx | {"hidden_dim": 48}, ValueError, "hidden_dim is 48; mxfp8 needs a multiple of 32"),
        ({"scale_dim": 6, "scale_layout": "column"}, ValueError, "scale_type_size is 6"),
        ({"expert_alignment": 8}, ValueError, "expert_alignment is for the expert layout"),
        ({"expert_rows": 8}, ValueError, "expert_rows is for the padded layout"),
        ({"layout": "padded", "max_total_recv_tokens": 8}, ValueError, "max_total_recv_tokens"),
    ):
        with raises(kind, pattern):
            make_op(**change)
    op, step = make_op(layout="padded", **mx), Step(scales=(8, E8M0))
    x, weights, scales, ids = step.inputs
    with raises(ValueError, "scales were given"):
        op.dispatch(*step.inputs)
    with raises(TypeError, "input is torch.float32"):
        op.dispatch(x.float(), weights, None, ids)
    with raises(ValueError, "quant_type is 'int8'"):
        op.dispatch(x, weights, None, ids, quant_type="int8")
    with raises(ValueError, "set scale_dim=8"):
        make_op().dispatch(x, weights, None, ids, quant_type="mxfp4")
    op.dispatch(x, weights, None, ids)
    with raises(ValueError, rf"input has shape .* expected \[{EXPERTS}, {RANKS * TOKENS}, hidden"):
        op.combine(answers(), None, ids)
    with raises(ValueError, rf"weights has shape .*, {TOP_K}\]"):
        op.combine(answers().expand(EXPERTS, -1, -1).contiguous(), weights[None], ids)
    with raises(ValueError, "layout is 'expert'"):
        make_op(layout="expert").dispatch_standard_moe(x, weights, None, ids)
    with raises(mori.Error, "has room for|too many rows"):
        op = make_op(layout="padded", expert_rows=2)
        op.dispatch(x, None, None, torch.zeros_like(ids))
        op.synchronize()
