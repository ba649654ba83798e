/* An initiator of an IO job: writes and reads, a few at a time, half of them with notifications. */
#include "tests/faults/faults.h"

#define IN_FLIGHT 3

struct flight {
	struct mori_io_status *status;
	int slot;
	bool doomed; /* its target was dead before it began */
};

static int self, target_life = -1;
static struct mori_io_engine *engine;
static struct mori_io_memory *memory;
static struct mori_io_memory_desc remote;

static void follow_target(void)
{
	int life = board->published - 1;
	struct mori_io_engine_desc target = board->target;
	struct mori_io_memory_desc described = board->target_memory;

	/* A target that has restarted may be writing them. */
	if (life == target_life || life != board->workers[0].life)
		return;
	STAGE(mori_io_peer_add(engine, &target));
	remote = described;
	target_life = life;
}

/* A free one, or else the one that failed first; -1 if there is neither. */
static int choose_slot(void)
{
	struct slot *slots = board->slots[self];
	int oldest = -1;

	for (int i = 0; i < io.slots; i++) {
		if (slots[i].stage == FREE ||
		    (slots[i].stage == SUCCEEDED &&
		     (!slots[i].awaited || slots[i].target_life != target_life)))
			return i;
		if (slots[i].stage == FAILED &&
		    (oldest < 0 || slots[i].round < slots[oldest].round))
			oldest = i;
	}
	return oldest;
}

static void fail(int index, const char *why)
{
	struct slot *slot = &board->slots[self][index];

	slot->awaited = 0;
	io_poison((slot->read ? io_local_slot : io_remote_slot)(self, index));
	slot->stage = FAILED;
	note_failure(self, why);
}

static bool submit(struct flight *flight, int index)
{
	struct slot *slot = &board->slots[self][index];
	uint64_t round = ++board->workers[self].round;
	bool read = round % 5 == 0;
	struct mori_io_range range = { index * io.slot_bytes,
				       read ? 0 : io_remote_slot(self, index) - io.target,
				       io.slot_bytes };
	struct mori_io_request request = { read ? MORI_IO_READ : MORI_IO_WRITE, &range, 1,
					   round % 2, round };

	io_judge_slot(self, index, false);
	slot->awaited = 0;
	slot->stage = SUBMITTED;
	slot->round = round;
	slot->read = read;
	slot->target_life = target_life;
	slot->awaited = request.notify ? round : 0;
	payload_fill(io_local_slot(self, index), io.slot_bytes, self, round, 0);
	flight->slot = index;
	flight->doomed = board->workers[0].is_dead;
	flight->doomed |= board->workers[0].life != target_life;
	if (!mori_io_submit(memory, &remote, &request, &flight->status))
		return true;
	fail(index, mori_last_error());
	return false;
}

static void judge_success(const struct flight *flight)
{
	struct slot *slot = &board->slots[self][flight->slot];
	const char *differs = slot->read ? payload_differs(io_local_slot(self, flight->slot),
							   io.slot_bytes, 0, 0, 0)
					 : payload_differs(io_remote_slot(self, flight->slot),
							   io.slot_bytes, self, slot->round, 0);

	if (flight->doomed)
		wrong("a hidden death: initiator %d's transfer to a dead target gave 0", self);
	if (differs && !board->workers[self].is_dead)
		wrong("initiator %d's transfer gave 0, and %s", self, differs);
	slot->stage = SUCCEEDED;
	board->workers[self].good++;
}

static bool has_ended(struct flight *flight)
{
	int result = mori_io_status_wait(flight->status, 5);

	if (result == -EINPROGRESS)
		return false;
	if (result)
		fail(flight->slot, mori_io_status_message(flight->status));
	else
		judge_success(flight);
	mori_io_status_release(flight->status);
	/* Failures that come at once would soon use up the slots. */
	usleep(result ? 20000 : 0);
	return true;
}

void initiator_main(int worker)
{
	struct flight flights[IN_FLIGHT];
	uint64_t begun = 0, ended = 0;

	self = worker;
	memory = io_open(self, io_local_slot(self, 0), io.slots * io.slot_bytes, &engine);
	for (int i = 0; i < io.slots; i++)
		board->slots[self][i].stage = FREE;
	for (;; worker_rest(self)) {
		int slot;

		follow_target();
		while (target_life >= 0 && begun - ended < IN_FLIGHT &&
		       (slot = choose_slot()) >= 0 && submit(&flights[begun % IN_FLIGHT], slot))
			begun++;
		while (ended < begun && has_ended(&flights[ended % IN_FLIGHT]))
			ended++;
	}
}
