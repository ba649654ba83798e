"""Carrying on without a late rank."""

import mori
from moe import Step, answers, make_op
from ranks import RANK, RANKS, raises


def test_a_mask_changes_no_result():
    op, step, y = make_op(mask_late_ranks=True), Step(), answers()
    for _ in range(2):
        step.check_dispatch(op.dispatch(*step.inputs))
        step.check_combine(op.combine(y, None, step.ids)[0], y)
        assert op.masked_ranks() == []
        op.clear_mask()
        with raises(mori.Error, "no dispatch"):
            op.combine(y, None, step.ids)
    with raises(ValueError, "only a handle with mask_late_ranks"):
        make_op().clear_mask()
    with raises(ValueError, "timeout_seconds"):
        make_op(timeout_seconds=-1)


def test_a_rank_that_hears_from_nobody_fails_until_the_mask_is_cleared():
    """Only rank 0 makes the call, so no result depends on how long anything takes."""
    op, step = make_op(mask_late_ranks=True, timeout_seconds=0.2), Step()
    if RANK == 0 and RANKS > 2:
        with raises(mori.Error, "cut off from most"):
            op.dispatch(*step.inputs)
            op.synchronize()
    elif RANK == 0:
        op.dispatch(*step.inputs)
        op.synchronize()
        assert op.masked_ranks() == [1]
    op.clear_mask()
    op.synchronize()
    assert op.masked_ranks() == []
