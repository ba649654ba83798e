#include "cli/collect/link_tools.h"

#include <pthread.h>

#include "runtime/base/clock.h"

#define LONGEST_CALL_SECONDS 5
#define FREE_TIME (8 * MORI_SECOND)
#define TIME_SHARE 10
#define RECENT (5 * MORI_SECOND)
/* Time enough for one pass over a node's NICs. */
#define ONE_PASS MORI_SECOND

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct {
	struct mori_reading reading;
	char *root;
	int64_t *given; /* by NIC, the time of the last answer that it got as its next */
	bool answered;
	int64_t first, time, spent;
} kept;

void mori_link_tools_keep(const struct mori_reading *reading)
{
	pthread_mutex_lock(&lock);
	mori_reading_free(&kept.reading);
	free(kept.root);
	free(kept.given);
	kept.root = mori_format("%s", reading->machine.root);
	kept.given = mori_alloc(reading->count, sizeof(*kept.given));
	kept.first = kept.time = mori_now();
	kept.spent = 0;
	kept.answered = false;
	kept.reading = (struct mori_reading){
		.machine = { kept.root, reading->machine.live,
			     MIN(reading->machine.tool_seconds, LONGEST_CALL_SECONDS) },
		.nics = mori_alloc(reading->count, sizeof(*reading->nics)),
	};
	for (const struct mori_vendor_nic *nic = reading->nics;
	     nic < reading->nics + reading->count; nic++) {
		struct mori_vendor_nic *copy = &kept.reading.nics[kept.reading.count];

		if (!nic->vendor->read_links)
			continue;
		kept.reading.count++;
		*copy = (struct mori_vendor_nic){ nic->vendor, .port_count = nic->port_count,
						  .links_error = nic->links_error };
		memcpy(copy->name, nic->name, sizeof(nic->name));
		memcpy(copy->pci, nic->pci, sizeof(nic->pci));
		memcpy(copy->ports, nic->ports, sizeof(nic->ports));
		kept.answered |= !nic->links_error.why[0];
	}
	pthread_mutex_unlock(&lock);
}

static bool is_too_old(size_t index, enum mori_tool_age age)
{
	int64_t elapsed = mori_now() - kept.time;

	if (age == MORI_TOOL_NEXT)
		return kept.given[index] == kept.time || elapsed > ONE_PASS;
	return age == MORI_TOOL_RECENT && elapsed > RECENT;
}

static void ask_again(void)
{
	int64_t start = mori_now();

	if (!kept.answered || kept.spent > FREE_TIME + (start - kept.first) / TIME_SHARE)
		return;
	mori_reading_take_links(&kept.reading);
	kept.time = mori_now();
	kept.spent += kept.time - start;
}

static void copy_out(const struct mori_vendor_nic *nic, struct mori_tool_links *links)
{
	*links = (struct mori_tool_links){ nic->port_count, .error = nic->links_error,
					   .time = kept.time };
	for (int i = 0; i < nic->port_count; i++) {
		memcpy(links->ports[i].netdev, nic->ports[i].netdev, IF_NAMESIZE);
		links->ports[i].status = nic->ports[i].status;
	}
}

bool mori_link_tools_read(const char *name, enum mori_tool_age age, struct mori_tool_links *links)
{
	size_t index = 0;
	bool found;

	pthread_mutex_lock(&lock);
	while (index < kept.reading.count && strcmp(kept.reading.nics[index].name, name))
		index++;
	found = index < kept.reading.count;
	if (found) {
		if (is_too_old(index, age))
			ask_again();
		if (age == MORI_TOOL_NEXT)
			kept.given[index] = kept.time;
		copy_out(&kept.reading.nics[index], links);
	}
	pthread_mutex_unlock(&lock);
	return found;
}
