/* Failures of peers, paths and NICs, which wait for the application to take them. */
#include <stdlib.h>

#include "runtime/io/peer.h"

/* The first ones name the cause, so later ones are dropped. */
#define MAX_WAITING 1024

struct mori_io_queued_failure {
	STAILQ_ENTRY(mori_io_queued_failure) link;
	struct mori_io_failure failure;
};

void mori_io_failure_add(struct mori_io_engine *engine, const struct mori_io_peer *peer,
			 const struct mori_io_rail *rail, int err, const char *why)
{
	struct mori_io_queued_failure *queued;

	if (engine->closing || engine->failure_count == MAX_WAITING || (peer && peer->removed))
		return;
	queued = calloc(1, sizeof(*queued));
	if (!queued)
		return;
	queued->failure.kind = !peer  ? MORI_IO_NIC_DOWN
			       : rail ? MORI_IO_PATH_FAILED
				      : MORI_IO_PEER_LOST;
	queued->failure.err = err;
	if (peer)
		MORI_COPY_TEXT(queued->failure.peer_key, peer->desc.key);
	if (rail && rail->nic) {
		MORI_COPY_TEXT(queued->failure.nic, rail->device->name);
		queued->failure.port = rail->nic->port;
	}
	MORI_COPY_TEXT(queued->failure.message, why);
	STAILQ_INSERT_TAIL(&engine->failures, queued, link);
	engine->failure_count++;
}

void mori_io_failures_check_rails(struct mori_io_engine *engine)
{
	char scratch[96];

	for (int r = MORI_IO_FIRST_NIC; r < engine->rail_count; r++) {
		struct mori_io_rail *rail = &engine->rails[r];

		if (rail->device && rail->err && rail->err != rail->reported_err)
			mori_io_failure_add(engine, NULL, rail, rail->err,
					    strerror_r(-rail->err, scratch, sizeof(scratch)));
		rail->reported_err = rail->err;
	}
}

static struct mori_io_queued_failure *dequeue(struct mori_io_engine *engine)
{
	struct mori_io_queued_failure *first = STAILQ_FIRST(&engine->failures);

	if (first) {
		STAILQ_REMOVE_HEAD(&engine->failures, link);
		engine->failure_count--;
	}
	return first;
}

void mori_io_failures_free(struct mori_io_engine *engine)
{
	while (engine->failure_count)
		free(dequeue(engine));
}

int mori_io_engine_take_failure(struct mori_io_engine *engine, struct mori_io_failure *out)
{
	struct mori_io_queued_failure *first;

	if (!engine || !out)
		return mori_log_error(EINVAL,
				      "taking a failure needs an engine and a place for it");
	mori_io_lock(engine);
	first = dequeue(engine);
	mori_io_unlock(engine);
	if (!first)
		return -ENOENT;
	*out = first->failure;
	free(first);
	return 0;
}
