/* The target of an IO job: it takes notifications, and removes initiators. */
#include "tests/faults/faults.h"

static struct mori_io_engine *engine;

static void take_notification(int initiator, int index)
{
	struct slot *slot = &board->slots[initiator][index];
	uint64_t round = slot->awaited;
	bool promised = slot->stage == SUCCEEDED;
	const char *differs = NULL;
	int result;

	if (!round || slot->target_life != board->workers[0].life)
		return;
	result = mori_io_notification_wait(engine, io_key(initiator), round,
					   promised ? AT_ONCE_SECONDS * 1000 : 0);
	if (result && !promised)
		return;
	if (!result && !slot->read)
		differs = payload_differs(io_remote_slot(initiator, index), io.slot_bytes,
					  initiator, round, 0);
	/* Its initiator may have given up meanwhile, and poisoned it. */
	if (!atomic_compare_exchange_strong(&slot->awaited, &round, 0))
		return;
	if (differs)
		wrong("a notification came before its bytes: %s", differs);
	if (result)
		wrong("initiator %d's round %llu succeeded, and its notification gives %d",
		      initiator, (unsigned long long)round, result);
}

static void remove_initiator(int initiator)
{
	bool dead = board->workers[initiator].is_dead;
	int err = mori_io_peer_remove(engine, io_key(initiator));

	if (err && (err != -ENOENT || !dead))
		return;
	/* Its slots are about to be spoiled, so it must judge no more. */
	board->workers[initiator].is_dead = true;
	for (int i = 0; i < io.slots; i++) {
		board->slots[initiator][i].awaited = 0;
		io_poison(io_remote_slot(initiator, i));
	}
	board->removed = initiator;
}

void target_main(int worker)
{
	mori_io_memory_describe(io_open(worker, io.target, io.target_bytes, &engine),
				&board->target_memory);
	mori_io_engine_describe(engine, &board->target);
	board->published = board->workers[worker].life + 1;
	for (;; worker_rest(worker)) {
		int unwanted = board->to_remove;

		if (!unwanted)
			board->removed = 0;
		else if (!board->removed)
			remove_initiator(unwanted);
		for (int i = 0; i < 2 * io.slots; i++)
			take_notification(1 + i % 2, i / 2);
		board->workers[worker].good++;
	}
}
