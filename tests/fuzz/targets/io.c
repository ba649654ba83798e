/*
 * An engine that is both target and initiator, with its control loop in this thread. Each part of
 * an input arrives in a round of its own, on the connection that its first byte names:
 * c, a client's control; p, a peer's control; a, data that is accepted; d, data that was dialled.
 */
#include <poll.h>
#include <sys/mman.h>

#include "runtime/io/peer.h"
#include "tests/fuzz/fuzz.h"

/* Seeds name the address. The page between two others is registered. */
#define PAGES ((uint8_t *)0x10000000)
#define PAGE 4096
#define QUIET_ROUNDS 4

static struct mori_io_engine *engine;
static struct mori_io_status *transfers[2];
static struct fuzz_bytes rest;
static int quiet_rounds, far_ends[UINT8_MAX + 1];

WRAP(pthread_create, int, pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
     void *argument)
{
	if (run != mori_io_control_main && run != mori_io_progress_main)
		return real_pthread_create(thread, attributes, run, argument);
	*thread = pthread_self();
	return 0;
}

/* The control thread's last round frees the peers. */
WRAP(pthread_join, int, pthread_t thread, void **result)
{
	if (!pthread_equal(thread, pthread_self()))
		return real_pthread_join(thread, result);
	mori_io_control_main(engine);
	return 0;
}

WRAP(mori_endpoint_resolve, int, const char *host MORI_UNUSED, int port MORI_UNUSED,
     int64_t deadline MORI_UNUSED, struct mori_endpoint *out)
{
	*out = (struct mori_endpoint){ { [15] = 1 } };
	return 0;
}

static void deliver(struct fuzz_bytes part)
{
	uint8_t name = part.size ? *part.at : 0;
	int dialled = fuzz_dialled();

	if (dialled >= 0)
		far_ends[far_ends['p'] < 0 ? 'p' : 'd'] = dialled;
	if (far_ends[name] < 0 && (name == 'c' || name == 'a'))
		far_ends[name] = fuzz_call(name == 'a');
	if (name)
		fuzz_send(far_ends[name], (struct fuzz_bytes){ part.at + 1, part.size - 1 });
}

/* The control loop sleeps here once in each round. This does the progress thread's work too. */
WRAP(ppoll, int, struct pollfd *fds, nfds_t count, const struct timespec *timeout MORI_UNUSED,
     const sigset_t *signals)
{
	struct mori_io_status *copy;

	if (rest.size)
		deliver(fuzz_split(&rest, FUZZ_PARTS));
	else if (++quiet_rounds == QUIET_ROUNDS)
		fuzz_hang_up();
	/* A write that may still land has its result once it has expired. */
	else if (quiet_rounds == QUIET_ROUNDS + 2)
		fuzz_skip_time(2 * engine->timeout);
	mori_io_lock(engine);
	engine->stopping = quiet_rounds >= 2 * QUIET_ROUNDS;
	while ((copy = TAILQ_FIRST(&engine->host_copies))) {
		mori_io_dequeue(copy);
		mori_io_host_copy(copy);
	}
	mori_io_rail_poll(engine, &engine->rails[MORI_IO_TCP_RAIL]);
	mori_io_unlock(engine);
	return real_ppoll(fds, count, &(struct timespec){ 0 }, signals);
}

static void start_transfers(void)
{
	static const struct mori_io_range ranges[] = { { 0, 64, 8 }, { 16, 128, 8 } };
	struct mori_io_engine_desc peer;
	struct mori_io_memory_desc remote;
	struct mori_io_memory *memory;

	REQUIRE(!mori_io_memory_register(engine, PAGES + PAGE, PAGE, MORI_IO_HOST, &memory));
	mori_io_memory_describe(memory, &remote);
	mori_io_engine_describe(engine, &peer);
	MORI_COPY_TEXT(peer.key, "peer");
	MORI_COPY_TEXT(remote.engine_key, "peer");
	REQUIRE(!mori_io_peer_add(engine, &peer));
	for (int i = 0; i < 2; i++) {
		struct mori_io_request request = { i ? MORI_IO_READ : MORI_IO_WRITE, &ranges[i], 1,
						   .notify = true };

		REQUIRE(!mori_io_submit(memory, &remote, &request, &transfers[i]));
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const uint8_t zeros[PAGE];
	struct mori_io_config config = { "engine", "::1", .backends = MORI_IO_LOCAL | MORI_IO_TCP };

	REQUIRE(mmap(PAGES, 3 * (size_t)PAGE, PROT_READ | PROT_WRITE,
		     MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == PAGES);
	rest = (struct fuzz_bytes){ data, size };
	quiet_rounds = 0;
	memset(far_ends, -1, sizeof(far_ends));
	REQUIRE(!mori_io_engine_create(&config, &engine));
	start_transfers();
	mori_io_control_main(engine);
	for (int i = 0; i < 2; i++) {
		REQUIRE(mori_io_status_wait(transfers[i], 0) != -EINPROGRESS);
		fuzz_require_printable(mori_io_status_message(transfers[i]));
		mori_io_status_release(transfers[i]);
	}
	REQUIRE(!mori_io_engine_destroy(engine));
	fuzz_hang_up();
	REQUIRE(!memcmp(PAGES, zeros, PAGE) && !memcmp(PAGES + 2 * (size_t)PAGE, zeros, PAGE));
	GOAL(memmem(PAGES + PAGE, PAGE, "a write!", 8));
	GOAL(memmem(PAGES + PAGE, PAGE, "a read!!", 8));
	munmap(PAGES, 3 * (size_t)PAGE);
	return 0;
}
