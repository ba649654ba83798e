/* The lives of contexts and their objects, and the events that name them. */
#include <sys/mman.h>

#include "model.h"

/* bnxt's doorbell has 20 bits for a queue's id. */
#define FIRST_ID 0x100
#define IDS (1 << 20)
#define MAX_UNREAD 4096

static struct object *objects[IDS];

/* Ids are taken in turn, so a stale key or QP number names nothing. */
void *create_object(struct context *context, enum kind kind, size_t size)
{
	static uint32_t next = FIRST_ID;
	static const char *const names[] = { "PDs", "MRs", "CQs", "QPs" };
	const struct ib_uverbs_query_device_resp *limits = &model.card.limits;
	const uint32_t most[] = { limits->max_pd, limits->max_mr, limits->max_cq, limits->max_qp };
	struct object *object;

	if (context->nic->objects[kind] == most[kind]) {
		reject(context, 0, "the NIC has %u %s, which is its limit", most[kind],
		       names[kind]);
		return NULL;
	}
	context->nic->objects[kind]++;
	object = allocate(size);
	for (int tries = 0; objects[next]; tries++) {
		if (tries == IDS)
			fail("there are more than %d objects", IDS);
		next = MAX((next + 1) % IDS, FIRST_ID);
	}
	*object = (struct object){ .kind = kind, .id = next, .context = context };
	objects[next] = object;
	next = MAX((next + 1) % IDS, FIRST_ID);
	LIST_INSERT_HEAD(&context->objects, object, link);
	return object;
}

void *find_object(const struct context *context, enum kind kind, uint32_t id)
{
	struct object *object = id < IDS ? objects[id] : NULL;

	return object && object->kind == kind && (!context || object->context == context) ? object
											  : NULL;
}

void destroy_object(struct object *object)
{
	struct mr *mr = (struct mr *)object;
	struct qp *qp = (struct qp *)object;

	if (object->kind == MR) {
		mr->pd->users--;
		object->context->nic->page_entries -= mr->page_entries;
	} else if (object->kind == QP) {
		keep_counters(qp);
		deactivate(qp);
		qp->pd->users--;
		qp->send_cq->object.users--;
		qp->recv_cq->object.users--;
	}
	object->context->nic->objects[object->kind]--;
	objects[object->id] = NULL;
	LIST_REMOVE(object, link);
	free(object);
}

static void close_ends(struct event_file *file)
{
	close(file->ends[0]);
	close(file->ends[1]);
}

struct event_file *add_event_file(struct context *context, int number, int ends[2])
{
	struct event_file *file;

	/* A number that is used again tells that its last file was closed. */
	LIST_FOREACH(file, &context->event_files, link)
		if (file->number == number)
			break;
	if (file) {
		close_ends(file);
	} else {
		file = allocate(sizeof(*file));
		LIST_INSERT_HEAD(&context->event_files, file, link);
	}
	file->number = number;
	memcpy(file->ends, ends, sizeof(file->ends));
	ends[0] = ends[1] = -1;
	return file;
}

void raise_event(struct context *context, struct object *object, enum ibv_event_type type)
{
	struct ib_uverbs_async_event_desc event = { object ? object->user_handle : 1, type };

	if (context->async &&
	    send(context->async->ends[1], &event, sizeof(event), MSG_DONTWAIT) > 0 && object)
		object->async_events++;
}

/* Both kinds of event begin with the object's handle. */
static uint32_t withdraw(const struct event_file *file, uint64_t handle, size_t size)
{
	static struct ib_uverbs_async_event_desc kept[MAX_UNREAD];
	uint32_t count = 0, withdrawn = 0;

	while (count < MAX_UNREAD && recv(file->ends[0], &kept[count], size, MSG_DONTWAIT) > 0) {
		if (kept[count].element == handle)
			withdrawn++;
		else
			count++;
	}
	for (uint32_t i = 0; i < count; i++)
		send(file->ends[1], &kept[i], size, MSG_DONTWAIT);
	return withdrawn;
}

void withdraw_events(struct object *object)
{
	struct cq *cq = (struct cq *)object;

	if (object->async_events)
		object->async_events -= withdraw(object->context->async, object->user_handle,
						 sizeof(struct ib_uverbs_async_event_desc));
	if (object->kind == CQ && cq->events)
		cq->events -= withdraw(cq->channel, object->user_handle,
				       sizeof(struct ib_uverbs_comp_event_desc));
}

void close_context(struct context *context)
{
	struct event_file *file, *next_file;
	struct object *object, *next;

	for (object = LIST_FIRST(&context->objects); object; object = next) {
		next = LIST_NEXT(object, link);
		destroy_object(object);
	}
	for (file = LIST_FIRST(&context->event_files); file; file = next_file) {
		next_file = LIST_NEXT(file, link);
		close_ends(file);
		free(file);
	}
	if (context->nic) {
		LIST_REMOVE(context, link);
		munmap(context->doorbells, sizeof(*context->doorbells));
		close(context->doorbell_file);
	}
	if (context->mailbox)
		munmap(context->mailbox, sizeof(*context->mailbox));
	close(context->socket);
	free(context);
}
