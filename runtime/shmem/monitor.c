#include "runtime/shmem/monitor.h"

#include <endian.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

#include "runtime/base/thread.h"
#include "runtime/shmem/shmem.h"

/* A process may have only 1024 descriptors. The leaders report the other processes' ends. */
#define MOST_PIDFDS 128
#define NOTICE_KIND_SHIFT 14

/* A notice is 16 bits: its kind, and below that a rank. */
enum notice {
	NOTICE_ENDED,
	NOTICE_FINALIZED, /* it has let go of its peers' heaps, and its process may live on */
	NOTICE_MOVED,	  /* the sender lives, and closes this connection for a new one */
};

struct reader {
	LIST_ENTRY(reader) link;
	struct mori_fault_report *report;
};

/* A connection to a rank, or a pidfd of its process. */
struct source {
	int rank;
	bool is_pidfd;
	uint16_t notice_le;
	size_t received;
};

#define MOST_SOURCES (MORI_BOOTSTRAP_NEIGHBOURS + MOST_PIDFDS)

struct mori_monitor {
	struct mori_shmem *shmem;
	struct mori_bootstrap *connections;
	int stop_fd;
	pthread_t thread;
	bool running;
	int count;
	struct source sources[MOST_SOURCES];
	struct pollfd polled[MOST_SOURCES + 1]; /* the sources that are still open, then stop_fd */
	struct mori_rank_set has_pidfd;

	pthread_mutex_t lock;
	struct mori_rank_set ended;
	/* A dying process closes its sockets before its GPU stops, so a pidfd has the last word. */
	struct mori_rank_set gone;
	LIST_HEAD(, reader) readers;
	struct mori_process processes[];
};

static bool same_process(struct mori_process a, struct mori_process b)
{
	return a.pid_namespace == b.pid_namespace && a.pid == b.pid;
}

/* To this rank's own group, and if @to_all also to the other leaders. */
static void send_notice(const struct mori_monitor *monitor, enum notice kind, int rank, bool to_all)
{
	uint16_t notice_le = htole16(kind << NOTICE_KIND_SHIFT | rank);
	int group = monitor->shmem->rank / MORI_BOOTSTRAP_GROUP;

	for (int i = 0; i < monitor->count; i++)
		if (!monitor->sources[i].is_pidfd && monitor->polled[i].fd >= 0 &&
		    (to_all || monitor->sources[i].rank / MORI_BOOTSTRAP_GROUP == group))
			send(monitor->polled[i].fd, &notice_le, sizeof(notice_le),
			     MSG_NOSIGNAL | MSG_DONTWAIT);
}

static void note_end(struct mori_monitor *monitor, const struct source *source, enum notice kind,
		     int rank)
{
	const struct mori_shmem *shmem = monitor->shmem;
	const struct reader *reader;
	bool is_news;

	if (rank >= shmem->ranks || rank == shmem->rank)
		return;
	pthread_mutex_lock(&monitor->lock);
	is_news = !mori_rank_set_has(&monitor->ended, rank);
	mori_rank_set_add(&monitor->ended, rank);
	if (source->is_pidfd || kind == NOTICE_FINALIZED ||
	    !mori_rank_set_has(&monitor->has_pidfd, rank))
		mori_rank_set_add(&monitor->gone, rank);
	LIST_FOREACH(reader, &monitor->readers, link)
		mori_rank_set_add_atomic(&reader->report->ended, rank);
	pthread_mutex_unlock(&monitor->lock);
	if (!is_news)
		return;
	mori_network_report_death(&shmem->network, rank);
	/* What another leader reports, it has reported to all leaders. */
	if (mori_bootstrap_leads(monitor->connections))
		send_notice(monitor, kind, rank, source->is_pidfd || source->rank == rank);
}

static bool has_ended_neighbour(const struct mori_monitor *monitor, int rank)
{
	int size = monitor->shmem->network.node_ranks, first = rank - rank % size;

	return (int)mori_rank_set_next(&monitor->ended, first) < first + size;
}

/*
 * A closed connection means that the rank died. A reset may come from a firewall while the rank
 * lives. But a rank that dies with its node, leaving a death notice unread, also causes a reset.
 *
 * Returns whether the connection is still worth watching.
 */
static bool hear_connection(struct mori_monitor *monitor, struct source *source, int fd)
{
	ssize_t got = recv(fd, (char *)&source->notice_le + source->received,
			   sizeof(source->notice_le) - source->received, MSG_DONTWAIT);
	uint16_t notice = le16toh(source->notice_le);

	if (got < 0 && (errno == EAGAIN || errno == EINTR))
		return true;
	if (got <= 0) {
		if (!got || (errno == ECONNRESET && has_ended_neighbour(monitor, source->rank)))
			note_end(monitor, source, NOTICE_ENDED, source->rank);
		return false;
	}
	source->received = (source->received + got) % sizeof(notice);
	if (source->received)
		return true;
	if (notice >> NOTICE_KIND_SHIFT == NOTICE_MOVED)
		return false;
	note_end(monitor, source, notice >> NOTICE_KIND_SHIFT, notice % (1 << NOTICE_KIND_SHIFT));
	return true;
}

static void hear(struct mori_monitor *monitor, struct source *source, int *fd)
{
	if (!source->is_pidfd) {
		if (!hear_connection(monitor, source, *fd))
			*fd = -1;
		return;
	}
	mori_fd_close(fd);
	for (int rank = 0; rank < monitor->shmem->ranks; rank++)
		if (same_process(monitor->processes[rank], monitor->processes[source->rank]))
			note_end(monitor, source, NOTICE_ENDED, rank);
}

static void *run(void *argument)
{
	struct mori_monitor *monitor = argument;
	struct pollfd *stop = &monitor->polled[monitor->count];

	*stop = (struct pollfd){ monitor->stop_fd, POLLIN };
	while (!stop->revents) {
		/* poll() fails if the descriptor limit was lowered; the stop must still be seen. */
		if (poll(monitor->polled, monitor->count + 1, -1) < 0) {
			poll(stop, 1, 1000);
			continue;
		}
		for (int i = 0; i < monitor->count; i++)
			if (monitor->polled[i].revents)
				hear(monitor, &monitor->sources[i], &monitor->polled[i].fd);
	}
	return NULL;
}

void mori_monitor_pause(struct mori_monitor *monitor)
{
	if (!monitor || !monitor->running)
		return;
	eventfd_write(monitor->stop_fd, 1);
	pthread_join(monitor->thread, NULL);
	eventfd_read(monitor->stop_fd, &(eventfd_t){ 0 });
	monitor->running = false;
}

int mori_monitor_resume(struct mori_monitor *monitor)
{
	int err;

	if (!monitor || monitor->running)
		return 0;
	err = mori_thread_start(&monitor->thread, "mori-monitor", run, monitor);
	monitor->running = !err;
	return err;
}

static void stop_watching(struct mori_monitor *monitor, enum notice why)
{
	mori_monitor_pause(monitor);
	send_notice(monitor, why, monitor->shmem->rank, true);
	for (int i = 0; i < monitor->count; i++)
		if (monitor->sources[i].is_pidfd)
			mori_fd_close(&monitor->polled[i].fd);
	monitor->count = 0;
	mori_bootstrap_close(monitor->connections);
}

static void add_source(struct mori_monitor *monitor, int rank, int fd, bool is_pidfd)
{
	monitor->sources[monitor->count] = (struct source){ rank, is_pidfd };
	monitor->polled[monitor->count++] = (struct pollfd){ fd, POLLIN };
}

/* From the start of this rank's node on. Ranks in a row that share a process share its pidfd. */
static void open_pidfds(struct mori_monitor *monitor)
{
	const struct mori_shmem *shmem = monitor->shmem;
	const struct mori_process *processes = monitor->processes;
	int first = shmem->rank - shmem->rank % shmem->network.node_ranks, opened = 0, last = -1;

	for (int i = 0; i < shmem->ranks; i++) {
		int rank = (first + i) % shmem->ranks, fd;

		if (last < 0 || !same_process(processes[rank], processes[last])) {
			if (opened == MOST_PIDFDS ||
			    same_process(processes[rank], processes[shmem->rank]))
				continue;
			fd = mori_process_open(processes[rank]);
			if (fd < 0)
				continue;
			add_source(monitor, rank, fd, true);
			opened++;
			last = rank;
		}
		mori_rank_set_add(&monitor->has_pidfd, rank);
	}
}

int mori_monitor_watch(struct mori_monitor *monitor, struct mori_bootstrap *connections,
		       const struct mori_process *processes)
{
	struct mori_neighbour neighbours[MORI_BOOTSTRAP_NEIGHBOURS];
	const struct reader *reader;

	if (!monitor)
		return 0;
	stop_watching(monitor, NOTICE_MOVED);
	pthread_mutex_lock(&monitor->lock);
	mori_each_rank(rank, &monitor->ended) {
		LIST_FOREACH(reader, &monitor->readers, link)
			mori_rank_set_remove_atomic(&reader->report->ended, rank);
	}
	monitor->ended = monitor->gone = monitor->has_pidfd = (struct mori_rank_set){ 0 };
	pthread_mutex_unlock(&monitor->lock);
	monitor->connections = connections;
	memcpy(monitor->processes, processes, monitor->shmem->ranks * sizeof(*processes));
	for (int i = 0, count = mori_bootstrap_neighbours(connections, neighbours); i < count; i++)
		add_source(monitor, neighbours[i].rank, neighbours[i].fd, false);
	open_pidfds(monitor);
	return mori_monitor_resume(monitor);
}

int mori_monitor_open(struct mori_shmem *shmem, struct mori_monitor **out)
{
	struct mori_monitor *monitor =
		calloc(1, sizeof(*monitor) + shmem->ranks * sizeof(monitor->processes[0]));
	int err;

	if (!monitor)
		return mori_log_errno(ENOMEM, "rank %d: watch the other ranks", shmem->rank);
	monitor->shmem = shmem;
	monitor->stop_fd = eventfd(0, EFD_CLOEXEC);
	if (monitor->stop_fd < 0) {
		err = mori_log_errno(errno, "eventfd");
		free(monitor);
		return err;
	}
	pthread_mutex_init(&monitor->lock, NULL);
	*out = monitor;
	return 0;
}

void mori_monitor_close(struct mori_monitor *monitor)
{
	if (!monitor)
		return;
	stop_watching(monitor, NOTICE_FINALIZED);
	close(monitor->stop_fd);
	for (struct reader *reader = LIST_FIRST(&monitor->readers), *next; reader; reader = next) {
		next = LIST_NEXT(reader, link);
		free(reader);
	}
	pthread_mutex_destroy(&monitor->lock);
	free(monitor);
}

bool mori_monitor_is_gone(struct mori_monitor *monitor, int rank, long *pid)
{
	struct mori_process process = monitor->processes[rank];
	bool gone;
	int fd;

	*pid = (long)process.pid;
	pthread_mutex_lock(&monitor->lock);
	gone = mori_rank_set_has(&monitor->gone, rank);
	pthread_mutex_unlock(&monitor->lock);
	if (gone || !process.pid_namespace ||
	    process.pid_namespace != monitor->processes[monitor->shmem->rank].pid_namespace)
		return gone;
	/* No notice comes of a rank that has no pidfd, and whose leader has ended too. */
	fd = mori_process_open(process);
	gone = fd == -ESRCH || (fd >= 0 && mori_process_has_ended(fd));
	mori_fd_close(&fd);
	return gone;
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
	report->ended = monitor->ended;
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
