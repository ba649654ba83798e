/* A kernel that only lets time pass: to read the device's clock, or to stand for other work. */
#include "kernels/comm/trace_args.h"
#include "kernels/device.h"

/* A CPU sleeps through most of a delay, since the work that it stands for would be a GPU's. */
MORI_INLINE uint32_t timer_pause(uint64_t ticks_left)
{
	return MORI_LANES == 1 && ticks_left > 200000 ? UINT32_MAX : 1;
}

MORI_INLINE void timer_run(const struct mori_timer_launch *launch, struct mori_thread self,
			   char *shared __attribute__((unused)))
{
	uint64_t start = mori_clock();

	for (uint64_t now = start; self.index == 0 && now - start < launch->ticks;
	     now = mori_clock()) {
		if (launch->shown)
			mori_flag_store(launch->shown, now);
		mori_pause(timer_pause(launch->ticks - (now - start)));
	}
}

#define KERNELS(X) X(mori_k_timer, timer_run, struct mori_timer_launch, char)

MORI_PROGRAM(KERNELS)
