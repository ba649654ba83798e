/* The top-k router: a wave picks each token's experts, best first; ties go to the lower id. */
#ifndef MORI_KERNELS_EP_ROUTER_H
#define MORI_KERNELS_EP_ROUTER_H

#include "kernels/ep/args.h"
#include "kernels/reduce/number.h"

#define ROUTER_SIGN 0x80000000u

struct router_shared {
	uint32_t unused;
};

/* e^x for x <= 0, good to 3 parts in 10^7. Kernels have no maths library. */
MORI_INLINE float router_exp(float x)
{
	int32_t power;
	float rest, series = 1.0f / 5040;

	if (x < -87)
		return 0;
	power = (int32_t)(x * 1.44269504f - 0.5f);
	/* ln 2 in two parts, of which the first multiplies exactly. */
	rest = x - power * 0.693359375f + power * 2.12194440e-4f;
	series = series * rest + 1.0f / 720;
	series = series * rest + 1.0f / 120;
	series = series * rest + 1.0f / 24;
	series = series * rest + 1.0f / 6;
	series = series * rest + 0.5f;
	series = series * rest + 1;
	return (series * rest + 1) * mori_float_of((uint32_t)(power + 127) << 23);
}

/* NaN counts as minus infinity, so that it is picked last. */
MORI_INLINE float router_logit(const struct mori_ep_router_launch *launch, uint64_t index)
{
	MORI_GLOBAL const uint16_t *halves = (MORI_GLOBAL const uint16_t *)launch->logits;
	uint32_t bits;

	if (launch->format == MORI_FORMAT_F32)
		bits = ((MORI_GLOBAL const uint32_t *)launch->logits)[index];
	else if (launch->format == MORI_FORMAT_BF16)
		bits = (uint32_t)halves[index] << 16;
	else
		bits = ((mori_pack)mori_from_f16(mori_splat(halves[index])))[0];
	return mori_float_of((bits & MORI_F32_MAGNITUDE) > MORI_F32_INFINITY
				     ? ROUTER_SIGN | MORI_F32_INFINITY
				     : bits);
}

/* The best candidate under @limit. A key orders by logit and then by falling id. */
MORI_INLINE uint64_t router_best(const struct mori_ep_router_launch *launch, uint64_t row,
				 uint64_t limit, unsigned lane)
{
	uint64_t best = 0;

	for (uint32_t expert = lane; expert < launch->experts; expert += MORI_LANES) {
		uint32_t bits = mori_bits_of(router_logit(launch, row + expert));
		uint64_t key =
			(uint64_t)(bits & ROUTER_SIGN ? ~bits : bits | ROUTER_SIGN) << 32 | ~expert;

		best = key < limit && key > best ? key : best;
	}
	for (unsigned mask = 1; mask < MORI_LANES; mask *= 2) {
		uint64_t other = (uint64_t)mori_lane_xor(best >> 32, mask) << 32;

		other |= mori_lane_xor(best, mask);
		best = other > best ? other : best;
	}
	return best;
}

/* Softmax scores are relative to the @top logit, and not yet divided by their sum. */
MORI_INLINE float router_score(const struct mori_ep_router_launch *launch, float logit, float top)
{
	float small;

	if (launch->scoring == MORI_SCORING_NONE)
		return logit;
	if (launch->scoring == MORI_SCORING_SOFTMAX)
		return logit == top ? 1 : router_exp(logit - top);
	small = router_exp(logit < 0 ? logit : -logit);
	return (logit < 0 ? small : 1) / (1 + small);
}

MORI_INLINE float router_sum_all(const struct mori_ep_router_launch *launch, uint64_t row,
				 float top, unsigned lane)
{
	float total = 0;

	for (uint32_t expert = lane; expert < launch->experts; expert += MORI_LANES)
		total += router_score(launch, router_logit(launch, row + expert), top);
	for (unsigned mask = 1; mask < MORI_LANES; mask *= 2)
		total += mori_float_of(mori_lane_xor(mori_bits_of(total), mask));
	return total;
}

MORI_INLINE void router_token(const struct mori_ep_router_launch *launch, uint64_t token,
			      unsigned lane)
{
	MORI_GLOBAL float *weights = launch->weights + token * launch->top_k;
	uint64_t row = token * launch->experts, key = UINT64_MAX;
	float top = 0, total = 0;

	for (uint32_t slot = 0; slot < launch->top_k; slot++) {
		uint32_t expert;
		float logit, score;

		key = router_best(launch, row, key, lane);
		expert = ~(uint32_t)key;
		logit = router_logit(launch, row + expert);
		top = slot ? top : logit;
		score = router_score(launch, logit, top);
		total += score;
		if (slot % MORI_LANES == lane) {
			launch->ids[token * launch->top_k + slot] = expert;
			weights[slot] = score;
		}
	}
	if (!launch->renormalize && launch->scoring != MORI_SCORING_SOFTMAX)
		return;
	if (!launch->renormalize)
		total = router_sum_all(launch, row, top, lane);
	for (uint32_t slot = lane; slot < launch->top_k && total != 0; slot += MORI_LANES)
		weights[slot] /= total;
}

MORI_INLINE void ep_router(const struct mori_ep_router_launch *launch, struct mori_thread self,
			   struct router_shared *shared __attribute__((unused)))
{
	for (uint32_t token = self.block * mori_waves(self) + mori_wave(self);
	     token < launch->tokens; token += self.blocks * mori_waves(self))
		router_token(launch, token, mori_lane(self));
}

#endif
