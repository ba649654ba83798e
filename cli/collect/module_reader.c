#include "cli/collect/module_reader.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#include "common/subprocess.h"
#include "common/text.h"
#include "runtime/base/clock.h"
#include "vendors/ethtool.h"

#define READER_LIFE_SECONDS 10
/* For the driver to finish the read that it is in. */
#define GRACE_SECONDS 0.15

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct mori_child *stuck;

static int read_bytes(const void *netdev, int page, int offset, int length, uint8_t *bytes)
{
	return mori_ethtool_read_module(netdev, page, offset, length, bytes);
}

/* Each interface comes after "copy" or "direct". */
int mori_module_reader_main(int count, char **words)
{
	struct mori_module_memory memory;

	alarm(READER_LIFE_SECONDS);
	for (int i = 0; i + 1 < count; i += 2) {
		mori_module_fetch(read_bytes, words[i + 1], !strcmp(words[i], "copy"), &memory);
		if (write(STDOUT_FILENO, &memory, sizeof(memory)) != sizeof(memory))
			return 1;
	}
	return 0;
}

static int start_reader(const struct mori_module_request *requests, size_t count, int output,
			struct mori_child **child)
{
	MORI_AUTO_FREE const char **argv = mori_alloc(2 * count + 4, sizeof(*argv));

	argv[0] = "/proc/self/exe";
	argv[1] = "agent";
	argv[2] = MORI_MODULE_READER_FLAG;
	for (size_t i = 0; i < count; i++) {
		argv[3 + 2 * i] = requests[i].is_copy ? "copy" : "direct";
		argv[4 + 2 * i] = requests[i].netdev;
	}
	return mori_child_start(argv, &(struct mori_child_options){ .stream = output }, child);
}

/* An answer is smaller than PIPE_BUF, so it arrives whole. */
static int receive(int pipe, int64_t deadline, struct mori_module_memory *memory)
{
	struct pollfd input = { pipe, POLLIN };

	while (poll(&input, 1, mori_deadline_ms(deadline)) <= 0)
		if (mori_deadline_passed(deadline))
			return -ETIMEDOUT;
	return read(pipe, memory, sizeof(*memory)) == sizeof(*memory) ? 0 : -EPIPE;
}

static void fail_all(struct mori_module_request *requests, size_t count, int err)
{
	for (size_t i = 0; i < count; i++)
		requests[i].memory = (struct mori_module_memory){ .err = err };
}

static void collect_answers(struct mori_module_request *requests, size_t count, int pipe,
			    int64_t deadline)
{
	for (size_t i = 0; i < count; i++) {
		int err = receive(pipe, deadline, &requests[i].memory);

		if (err) {
			fail_all(requests + i, count - i, err == -ETIMEDOUT ? -ETIME : err);
			requests[i].memory.err = err;
			return;
		}
	}
}

static void end_reader(struct mori_child *child)
{
	mori_child_signal(child, SIGKILL);
	if (mori_child_wait(child, mori_deadline_in(GRACE_SECONDS)) >= 0) {
		mori_child_free(child);
		return;
	}
	pthread_mutex_lock(&lock);
	mori_child_free(stuck);
	stuck = child;
	pthread_mutex_unlock(&lock);
}

void mori_modules_read(struct mori_module_request *requests, size_t count, double seconds)
{
	int64_t deadline = mori_deadline_in(seconds);
	struct mori_child *child;
	int fds[2], err;

	if (!count || mori_module_reader_is_stuck()) {
		fail_all(requests, count, -ETIME);
		return;
	}
	if (pipe2(fds, O_CLOEXEC)) {
		fail_all(requests, count, -errno);
		return;
	}
	err = start_reader(requests, count, fds[1], &child);
	close(fds[1]);
	if (err) {
		fail_all(requests, count, err);
	} else {
		collect_answers(requests, count, fds[0], deadline);
		/* One that has answered for the last module is past the driver. */
		if (requests[count - 1].memory.err == -ETIME ||
		    requests[count - 1].memory.err == -ETIMEDOUT)
			end_reader(child);
		else
			mori_child_free(child);
	}
	close(fds[0]);
}

bool mori_module_reader_is_stuck(void)
{
	bool is_stuck;

	pthread_mutex_lock(&lock);
	is_stuck = mori_child_wait(stuck, 0) < 0;
	pthread_mutex_unlock(&lock);
	return is_stuck;
}
