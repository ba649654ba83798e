/* Notifications that have not been taken: a hash table. */
#ifndef MORI_IO_INBOX_H
#define MORI_IO_INBOX_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/queue.h>

/* Beyond this many, senders get no ack until there is room. */
#define MORI_IO_INBOX_SIZE 262144

struct mori_io_notification {
	uint64_t sender; /* the hash of the sender's key */
	uint64_t instance, id;
	bool failed;
};

/* Starts zeroed. */
struct mori_io_inbox {
	/* Allocated at the first notification. */
	LIST_HEAD(mori_io_entries, mori_io_entry) * buckets, spare;
	size_t count;
};

/* Returns 0 or -ENOMEM. */
int mori_io_inbox_put(struct mori_io_inbox *inbox, const struct mori_io_notification *notification);

/* Returns as mori_io_notification_wait() does. */
int mori_io_inbox_take(struct mori_io_inbox *inbox, uint64_t sender, uint64_t id);

/* A restarted sender counts from 0 again, so its old notifications would be taken for new ones. */
void mori_io_inbox_forget_others(struct mori_io_inbox *inbox, uint64_t sender, uint64_t instance);

void mori_io_inbox_free(struct mori_io_inbox *inbox);

#endif
