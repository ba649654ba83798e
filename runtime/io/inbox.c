#include "runtime/io/inbox.h"

#include <errno.h>
#include <stdlib.h>

#define BUCKETS 16384

struct mori_io_entry {
	struct mori_io_notification notification;
	LIST_ENTRY(mori_io_entry) link;
};

static struct mori_io_entries *bucket_of(struct mori_io_inbox *inbox, uint64_t sender, uint64_t id)
{
	return &inbox->buckets[((sender ^ id) * 0x9e3779b97f4a7c15 >> 40) % BUCKETS];
}

static void discard(struct mori_io_inbox *inbox, struct mori_io_entry *entry)
{
	LIST_REMOVE(entry, link);
	LIST_INSERT_HEAD(&inbox->spare, entry, link);
	inbox->count--;
}

static void free_entries(struct mori_io_entries *list)
{
	for (struct mori_io_entry *entry = LIST_FIRST(list), *next; entry; entry = next) {
		next = LIST_NEXT(entry, link);
		free(entry);
	}
}

void mori_io_inbox_free(struct mori_io_inbox *inbox)
{
	for (size_t i = 0; inbox->count && i < BUCKETS; i++)
		free_entries(&inbox->buckets[i]);
	free_entries(&inbox->spare);
	free(inbox->buckets);
	*inbox = (struct mori_io_inbox){ 0 };
}

int mori_io_inbox_put(struct mori_io_inbox *inbox, const struct mori_io_notification *notification)
{
	struct mori_io_entry *entry = LIST_FIRST(&inbox->spare);

	if (!inbox->buckets)
		inbox->buckets = calloc(BUCKETS, sizeof(*inbox->buckets));
	if (entry)
		LIST_REMOVE(entry, link);
	else if (inbox->buckets)
		entry = malloc(sizeof(*entry));
	if (!entry)
		return -ENOMEM;
	entry->notification = *notification;
	LIST_INSERT_HEAD(bucket_of(inbox, notification->sender, notification->id), entry, link);
	inbox->count++;
	return 0;
}

int mori_io_inbox_take(struct mori_io_inbox *inbox, uint64_t sender, uint64_t id)
{
	struct mori_io_entry *entry, *oldest = NULL;

	if (!inbox->count)
		return -EINPROGRESS;
	LIST_FOREACH(entry, bucket_of(inbox, sender, id), link)
		if (entry->notification.sender == sender && entry->notification.id == id)
			oldest = entry;
	if (!oldest)
		return -EINPROGRESS;
	discard(inbox, oldest);
	return oldest->notification.failed ? -EREMOTEIO : 0;
}

void mori_io_inbox_forget_others(struct mori_io_inbox *inbox, uint64_t sender, uint64_t instance)
{
	struct mori_io_entry *entry, *next;

	for (size_t i = 0; inbox->count && i < BUCKETS; i++) {
		for (entry = LIST_FIRST(&inbox->buckets[i]); entry; entry = next) {
			next = LIST_NEXT(entry, link);
			if (entry->notification.sender == sender &&
			    entry->notification.instance != instance)
				discard(inbox, entry);
		}
	}
}
