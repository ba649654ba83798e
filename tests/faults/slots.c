/*
 * The memory of an IO job: a target's, in which two initiators write and read slots. All processes
 * map it, so each result is judged as it is reported. A failed transfer's destination is then
 * poisoned, and left alone for as long as other slots last.
 */
#include "tests/faults/faults.h"

#define PORT 18000
#define INITIATORS 2
#define POISON MOST_WORKERS /* as a sender */

struct io_memory io;
static char *locals;

void io_prepare(void)
{
	io.slot_bytes = (size_t[]){ 4096, 512 << 10, 20 << 20 }[board->plan.size];
	io.slots = (int[]){ MOST_SLOTS, 48, 5 }[board->plan.size];
	io.target_bytes = (1 + INITIATORS * io.slots) * io.slot_bytes;
	io.target = shared_zeros(io.target_bytes);
	locals = shared_zeros(io.target_bytes);
	payload_fill(io.target, io.slot_bytes, 0, 0, 0);
}

char *io_remote_slot(int initiator, int slot)
{
	return io.target + (1 + (size_t)(initiator - 1) * io.slots + slot) * io.slot_bytes;
}

char *io_local_slot(int initiator, int slot)
{
	return locals + (io_remote_slot(initiator, slot) - io.target);
}

void io_poison(char *slot)
{
	payload_fill(slot, io.slot_bytes, POISON, 0, 0);
}

void io_judge_slot(int initiator, int index, bool removed)
{
	const struct slot *slot = &board->slots[initiator][index];
	const char *differs;

	if (!removed && slot->stage != FAILED)
		return;
	differs = payload_differs(
		(!removed && slot->read ? io_local_slot : io_remote_slot)(initiator, index),
		io.slot_bytes, POISON, 0, 0);
	if (differs)
		wrong("a late write: bytes of initiator %d landed after %s: %s", initiator,
		      removed ? "its removal" : "a failure was reported", differs);
}

const char *io_key(int worker)
{
	return (const char *[]){ "target", "first", "second" }[worker];
}

struct mori_io_memory *io_open(int worker, void *start, size_t bytes, struct mori_io_engine **out)
{
	struct mori_io_config config = { io_key(worker), .port = worker ? 0 : PORT,
					 .backends = MORI_IO_LOCAL | MORI_IO_TCP,
					 .timeout_ms = (int)(board->plan.timeout * 1000) };
	struct mori_io_memory *memory = NULL;
	int err;

	/* The limit on descriptors may be low for a while. */
	while ((err = mori_io_engine_create(&config, out))) {
		note_failure(worker, mori_last_error());
		if (err == -EADDRINUSE)
			wrong("a hidden death: the dead target's port is still in use");
		usleep(20000);
	}
	STAGE(mori_io_memory_register(*out, start, bytes, MORI_IO_HOST, &memory));
	return memory;
}
