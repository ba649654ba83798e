#include "runtime/shmem/monitor.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "runtime/base/thread.h"
#include "runtime/shmem/shmem.h"

struct reader {
	LIST_ENTRY(reader) link;
	struct mori_fault_report *report;
};

struct mori_monitor {
	struct mori_shmem *shmem;
	struct mori_bootstrap *connections;
	int stop_fd;
	int sockets[MORI_MAX_RANKS], pidfds[MORI_MAX_RANKS]; /* -1 where none is watched */
	pthread_t thread;
	bool running;

	pthread_mutex_t lock;
	struct mori_rank_set dead;
	LIST_HEAD(, reader) readers;
};

static void notify_kernels(struct mori_monitor *monitor, int rank)
{
	const struct reader *reader;

	pthread_mutex_lock(&monitor->lock);
	mori_rank_set_add(&monitor->dead, rank);
	LIST_FOREACH(reader, &monitor->readers, link)
		mori_rank_set_add_atomic(&reader->report->ended, rank);
	pthread_mutex_unlock(&monitor->lock);
}

static void note_death(struct mori_monitor *monitor, uint16_t rank)
{
	const struct mori_shmem *shmem = monitor->shmem;

	if (rank >= shmem->ranks || rank == shmem->rank || mori_rank_set_has(&monitor->dead, rank))
		return;
	notify_kernels(monitor, rank);
	if (shmem->network.proxy && mori_rank_set_has(&shmem->network.connected, rank))
		mori_proxy_report_death(shmem->network.proxy, rank);
	for (int peer = 1; !shmem->rank && peer < shmem->ranks; peer++)
		if (monitor->sockets[peer] >= 0)
			send(monitor->sockets[peer], &rank, sizeof(rank),
			     MSG_NOSIGNAL | MSG_DONTWAIT);
}

static bool has_dead_neighbour(const struct mori_monitor *monitor, int rank)
{
	int size = monitor->shmem->network.node_ranks;

	return (int)mori_rank_set_next(&monitor->dead, rank - rank % size) <
	       rank - rank % size + size;
}

/*
 * A closed connection means that the rank died. A reset may come from a firewall while the rank
 * lives. But a rank that dies with its node, leaving a death notice unread, also causes a reset.
 */
static void recv_death_notice(struct mori_monitor *monitor, int rank)
{
	uint16_t dead;
	ssize_t got = recv(monitor->sockets[rank], &dead, sizeof(dead), MSG_DONTWAIT);

	if (got == sizeof(dead)) {
		note_death(monitor, dead);
	} else if (!got || (errno != EAGAIN && errno != EINTR)) {
		monitor->sockets[rank] = -1;
		if (!got || (errno == ECONNRESET && has_dead_neighbour(monitor, rank)))
			note_death(monitor, rank);
	}
}

static void *run(void *argument)
{
	struct mori_monitor *monitor = argument;
	struct pollfd polled[1 + 2 * MORI_MAX_RANKS] = { { monitor->stop_fd, POLLIN } };
	int ranks[ARRAY_SIZE(polled)];

	while (!polled[0].revents) {
		int count = 1;

		for (int i = 0; i < 2 * monitor->shmem->ranks; i++) {
			int fd = (i % 2 ? monitor->pidfds : monitor->sockets)[i / 2];

			if (fd < 0 || mori_rank_set_has(&monitor->dead, i / 2))
				continue;
			ranks[count] = i / 2;
			polled[count++] = (struct pollfd){ fd, POLLIN };
		}
		/* poll() fails if the descriptor limit was lowered; the stop must still be seen. */
		if (poll(polled, count, -1) < 0)
			poll(polled, 1, 1000);
		for (int i = 1; i < count; i++) {
			if (polled[i].revents && polled[i].fd == monitor->pidfds[ranks[i]])
				note_death(monitor, ranks[i]);
			else if (polled[i].revents)
				recv_death_notice(monitor, ranks[i]);
		}
	}
	return NULL;
}

int mori_monitor_open(struct mori_shmem *shmem, struct mori_bootstrap *connections,
		      const struct mori_process *processes, struct mori_monitor **out)
{
	struct mori_monitor *monitor = malloc(sizeof(*monitor));
	int err;

	if (!monitor) {
		mori_bootstrap_close(connections);
		return mori_log_errno(ENOMEM, "rank %d: watch the other ranks", shmem->rank);
	}
	*monitor = (struct mori_monitor){ shmem, connections, eventfd(0, EFD_CLOEXEC),
					  .lock = PTHREAD_MUTEX_INITIALIZER };
	err = monitor->stop_fd < 0 ? mori_log_errno(errno, "eventfd") : 0;
	for (int rank = 0; rank < shmem->ranks; rank++) {
		monitor->sockets[rank] = mori_bootstrap_socket(connections, rank);
		monitor->pidfds[rank] = rank == shmem->rank || shmem->own_process_heaps[rank]
						? -1
						: mori_process_open(processes[rank]);
	}
	if (!err)
		err = mori_thread_start(&monitor->thread, "mori-monitor", run, monitor);
	monitor->running = !err;
	if (err)
		mori_monitor_close(monitor);
	else
		*out = monitor;
	return err;
}

void mori_monitor_close(struct mori_monitor *monitor)
{
	if (!monitor)
		return;
	if (monitor->running) {
		eventfd_write(monitor->stop_fd, 1);
		pthread_join(monitor->thread, NULL);
	}
	for (int rank = 0; rank < monitor->shmem->ranks; rank++)
		mori_fd_close(&monitor->pidfds[rank]);
	mori_fd_close(&monitor->stop_fd);
	for (struct reader *reader = LIST_FIRST(&monitor->readers), *next; reader; reader = next) {
		next = LIST_NEXT(reader, link);
		free(reader);
	}
	mori_bootstrap_close(monitor->connections);
	free(monitor);
}

int mori_monitor_add(struct mori_monitor *monitor, struct mori_fault_report *report)
{
	struct reader *reader;

	if (!monitor)
		return 0;
	reader = malloc(sizeof(*reader));
	if (!reader)
		return mori_log_errno(ENOMEM, "watch the other ranks");
	reader->report = report;
	pthread_mutex_lock(&monitor->lock);
	LIST_INSERT_HEAD(&monitor->readers, reader, link);
	report->ended = monitor->dead;
	pthread_mutex_unlock(&monitor->lock);
	return 0;
}

void mori_monitor_remove(struct mori_monitor *monitor, struct mori_fault_report *report)
{
	struct reader *reader;

	if (!monitor)
		return;
	pthread_mutex_lock(&monitor->lock);
	LIST_FOREACH(reader, &monitor->readers, link)
		if (reader->report == report)
			break;
	if (reader)
		LIST_REMOVE(reader, link);
	pthread_mutex_unlock(&monitor->lock);
	free(reader);
}
