/* Writes that come at LOAD times the rate of a slow link. What the link can carry must succeed. */
#include <stdio.h>

#include "tests/faults/faults.h"

#define KBIT 100000
#define BYTES (1 << 20)
#define DEADLINE_MS 1500
#define SECONDS 8
#define SECONDS_TO_SETTLE 3
#define MOST_WRITES 4096
/* Of a frame, this is TCP's payload. */
#define WRITES_PER_SECOND (KBIT * 1000.0 / 8 * 1448 / 1514 / BYTES)

static struct mori_io_memory *open_end(int node, struct mori_io_engine **engine)
{
	struct mori_io_config config = { io_key(node), .backends = MORI_IO_TCP,
					 .timeout_ms = DEADLINE_MS };
	struct mori_io_memory *memory = NULL;

	/* Its threads stay in that namespace. */
	network_enter(node);
	STAGE(mori_io_engine_create(&config, engine));
	STAGE(mori_io_memory_alloc(*engine, BYTES, MORI_IO_HOST, &memory));
	return memory;
}

void overload_run(double load)
{
	static struct mori_io_status *statuses[MOST_WRITES];
	static const struct mori_io_range range = { .size = BYTES };
	double possible = (SECONDS - SECONDS_TO_SETTLE) * WRITES_PER_SECOND;
	struct mori_io_engine *target, *initiator;
	int begun = 0, carried = 0, failed = 0;
	struct mori_io_memory *memory;

	network_make(2);
	network_harm(&(struct fault){ THROTTLE, .amount = KBIT }, 0, true);
	setenv("MORI_SOCKET_IFNAME", "data", 1);
	mori_io_memory_describe(open_end(0, &target), &board->target_memory);
	mori_io_engine_describe(target, &board->target);
	memory = open_end(1, &initiator);
	STAGE(mori_io_peer_add(initiator, &board->target));
	for (int64_t start = mori_now(), now; (now = mori_now() - start) < SECONDS * MORI_SECOND;
	     usleep(2000)) {
		while (begun < MIN(1e-9 * now * load * WRITES_PER_SECOND, MOST_WRITES))
			STAGE(mori_io_submit(memory, &board->target_memory,
					     &(struct mori_io_request){ MORI_IO_WRITE, &range, 1 },
					     &statuses[begun++]));
		for (int i = 0; i < begun; i++) {
			int result =
				statuses[i] ? mori_io_status_wait(statuses[i], 0) : -EINPROGRESS;

			if (result == -EINPROGRESS)
				continue;
			failed += result != 0;
			carried += !result && now >= SECONDS_TO_SETTLE * MORI_SECOND;
			statuses[i] = NULL;
		}
	}
	if (load < 1 ? failed : carried < 0.8 * possible)
		wrong("at a load of %g, %d writes failed, and %d of a possible %.0f succeeded",
		      load, failed, carried, possible);
	printf("right: at a load of %g, %d writes failed, and %d of a possible %.0f succeeded\n",
	       load, failed, carried, possible);
}
