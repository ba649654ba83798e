/*
 * A page that a target shares with an initiator on its node, which copies by itself. It lets the
 * target revoke memory from an initiator that is stopped between two copies.
 *
 * The initiator increments copies and then reads revocations. The target increments revocations and
 * then reads copies. So either the copy does not begin, or the target sees it.
 */
#ifndef MORI_IO_GATE_H
#define MORI_IO_GATE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

struct mori_io_gate {
	atomic_bool in_use;	      /* the initiator has mapped the gate, and counts every copy */
	_Atomic uint64_t copies;      /* under way */
	_Atomic uint64_t revocations; /* that the target has sent, or MORI_IO_GATE_SHUT */
};

#define MORI_IO_GATE_SHUT UINT64_MAX

/** mori_io_gate_enter() - false if the target has sent more than @seen revocations; accepts NULL */
static inline bool mori_io_gate_enter(struct mori_io_gate *gate, uint64_t seen)
{
	if (!gate)
		return true;
	gate->copies++;
	if (gate->revocations == seen)
		return true;
	gate->copies--;
	return false;
}

static inline void mori_io_gate_leave(struct mori_io_gate *gate)
{
	if (gate)
		gate->copies--;
}

/** mori_io_gate_is_idle() - whether no copy can be accessing revoked memory; accepts NULL */
static inline bool mori_io_gate_is_idle(struct mori_io_gate *gate)
{
	return gate && gate->in_use && !gate->copies;
}

#endif
