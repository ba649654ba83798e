/*
 * A leader's side of a step.
 *
 * Only a leader knows which of its own ranks are missing. So one whose deadline passes sends the
 * other leaders that list, they answer with theirs, and all name the same ranks.
 */
#include <stdlib.h>

#include "runtime/bootstrap/step.h"

struct lead {
	struct mori_bootstrap *bootstrap;
	const struct mori_step *step;
	int group, groups;
	struct mori_rank_range own, all;
	int64_t deadline;
	bool shared;	      /* the other leaders have been sent this group's part */
	bool told_late, late; /* another leader, or this one, has sent its missing ranks */
	uint64_t missing_le;  /* as this leader sent them */
	int failed_rank;      /* the lowest of this group so far */
	struct mori_bootstrap_outcome failure, end;
	int errors[MORI_BOOTSTRAP_GROUPS]; /* of other groups, whose part is then the text */
	bool has_group[MORI_BOOTSTRAP_GROUPS], is_late[MORI_BOOTSTRAP_GROUPS];
	struct mori_part from_members[MORI_BOOTSTRAP_GROUP], to_members[MORI_BOOTSTRAP_GROUP];
	struct mori_part from_groups[MORI_BOOTSTRAP_GROUPS], to_groups[MORI_BOOTSTRAP_GROUPS];
};

static struct mori_rank_range one_rank(int rank)
{
	return (struct mori_rank_range){ rank, rank + 1 };
}

static void fail_for_memory(struct lead *lead)
{
	mori_bootstrap_fail(&lead->end, ENOMEM, true, "rank %d is out of memory",
			    lead->bootstrap->rank);
}

/* The frame's header has come, from ranks @from, whose part should have @bytes. */
static void check_frame(struct lead *lead, const struct mori_bootstrap_link *link,
			struct mori_rank_range from, size_t bytes)
{
	const struct mori_bootstrap_frame *frame = &link->frame;
	const struct mori_step *step = lead->step;
	int self = lead->bootstrap->rank;
	int senders = step->kind == MORI_STEP_GATHER ? from.end - from.first : 1;

	if (strncmp(frame->step, step->name, sizeof(frame->step) - 1))
		mori_bootstrap_fail(&lead->end, EPROTO, true,
				    "rank %d is at '%s', and rank %d at '%s'", link->rank,
				    frame->step, self, step->name);
	if (frame->error)
		return;
	if (step->kind == MORI_STEP_EXCHANGE && (frame->size > bytes || frame->size % step->size))
		mori_bootstrap_fail(&lead->end, EPROTO, true,
				    "rank %d's items differ in size from rank %d's", link->rank,
				    self);
	else if (step->kind != MORI_STEP_EXCHANGE && frame->size != bytes)
		mori_bootstrap_fail(&lead->end, EPROTO, true,
				    "rank %d gives %llu bytes, and rank %d gives %zu", link->rank,
				    (unsigned long long)frame->size / senders, self, step->size);
}

/* Returns whether a whole frame has come, which is an error or the part of ranks @from for @to. */
static bool receive(struct lead *lead, struct mori_bootstrap_link *link,
		    struct mori_rank_range from, struct mori_rank_range to)
{
	size_t bytes = mori_step_bytes(lead->step, from, to);
	int err = mori_bootstrap_receive_some(link, bytes);

	if (err == -EAGAIN)
		return false;
	if (err == -ENOMEM)
		fail_for_memory(lead);
	else if (err && (err != -EMSGSIZE || link->frame.error))
		mori_bootstrap_fail(&lead->end, err, true, "rank %d has ended", link->rank);
	/* A leader that has given up may have done so at another step. */
	else if (!link->frame.error || link->frame.timeout_ms >= 0)
		check_frame(lead, link, from, bytes);
	return !lead->end.final;
}

static void hear_member(struct lead *lead, struct mori_bootstrap_link *link)
{
	struct mori_part *part = &lead->from_members[link->rank - lead->own.first];

	if (!receive(lead, link, one_rank(link->rank), lead->all))
		return;
	*part = (struct mori_part){ mori_bootstrap_take(link), link->frame.size };
	lead->bootstrap->missing[link->rank] = false;
	if (link->frame.error && (!lead->failure.error || link->rank < lead->failed_rank)) {
		lead->failure.error = 0;
		lead->failed_rank = link->rank;
		mori_bootstrap_fail(&lead->failure, link->frame.error, false, "rank %d failed: %s",
				    link->rank, part->data);
	}
	mori_bootstrap_limit_deadline(&lead->deadline, link->frame.timeout_ms);
}

static void note_late(struct lead *lead, int group, struct mori_part part)
{
	struct mori_rank_range ranks = mori_group_ranks(lead->bootstrap, group);
	struct mori_codec in = mori_codec_of(part.data, part.size);
	uint64_t missing = mori_get(&in);

	lead->told_late = lead->is_late[group] = true;
	for (int rank = ranks.first; rank < ranks.end; rank++)
		lead->bootstrap->missing[rank] = missing >> (rank - ranks.first) & 1;
}

/*
 * Until this leader has shared its part, no other can be at a later step. So what follows their
 * parts is read too: they may have given up on this leader.
 */
static bool listens_to(const struct lead *lead, int group)
{
	return group != lead->group && !lead->is_late[group] &&
	       (!lead->has_group[group] || (!lead->shared && !lead->late));
}

static void hear_leader(struct lead *lead, int group)
{
	struct mori_bootstrap_link *link = &lead->bootstrap->leaders[group];
	const struct mori_bootstrap_frame *frame = &link->frame;

	while (!lead->end.final && listens_to(lead, group) &&
	       receive(lead, link, mori_group_ranks(lead->bootstrap, group), lead->own)) {
		struct mori_part part = { mori_bootstrap_take(link), frame->size };

		if (frame->error && frame->timeout_ms == MORI_FRAME_LATE) {
			note_late(lead, group, part);
		} else if (frame->error && frame->timeout_ms < 0) {
			mori_bootstrap_fail(&lead->end, frame->error, true, "%s", part.data);
		} else if (lead->has_group[group]) {
			mori_bootstrap_fail(&lead->end, EPROTO, true, "rank %d sends two parts",
					    link->rank);
		} else {
			/* A part that comes after the deadline leaves its leader missing. */
			lead->bootstrap->missing[link->rank] = lead->late;
			lead->has_group[group] = true;
			lead->from_groups[group] = part;
			lead->errors[group] = frame->error;
			continue;
		}
		free(part.data);
	}
}

/* Waits for any link until @until, and serves those that are ready. */
static void serve(struct lead *lead, int64_t until)
{
	struct mori_bootstrap *bootstrap = lead->bootstrap;
	struct mori_bootstrap_link *links[MORI_BOOTSTRAP_NEIGHBOURS];
	struct pollfd polled[MORI_BOOTSTRAP_NEIGHBOURS];
	int count = 0;

	for (int group = 0; group < lead->groups; group++) {
		struct mori_bootstrap_link *link = links[count] = &bootstrap->leaders[group];
		short events = (listens_to(lead, group) ? POLLIN : 0) |
			       (mori_bootstrap_is_sending(link) ? POLLOUT : 0);

		if (events)
			polled[count++] = (struct pollfd){ link->fd, events };
	}
	for (int rank = lead->own.first; rank < lead->own.end && !lead->late; rank++) {
		struct mori_bootstrap_link *link = &bootstrap->members[rank - lead->own.first];

		links[count] = link;
		if (bootstrap->missing[rank])
			polled[count++] = (struct pollfd){ link->fd, POLLIN };
	}
	if (poll(polled, count, mori_deadline_ms(until)) < 0 && errno == EINVAL)
		mori_bootstrap_fail(&lead->end, EMFILE, true,
				    "rank %d has too many open files; raise ulimit -n",
				    bootstrap->rank);
	for (int i = 0; i < count && !lead->end.final; i++) {
		if (!polled[i].revents)
			continue;
		mori_bootstrap_send_some(links[i]);
		if (mori_group_of(links[i]->rank) == lead->group)
			hear_member(lead, links[i]);
		else
			hear_leader(lead, mori_group_of(links[i]->rank));
	}
}

static uint64_t own_missing(const struct lead *lead)
{
	uint64_t missing = 0;

	for (int rank = lead->own.first; rank < lead->own.end; rank++)
		missing |= (uint64_t)lead->bootstrap->missing[rank] << (rank - lead->own.first);
	return missing;
}

/* Only some steps have a different message for each receiver; otherwise @messages[0] serves all. */
static struct mori_part message_for(struct lead *lead, const struct mori_part *parts, int count,
				    struct mori_rank_range to, struct mori_part *messages,
				    int index)
{
	if (lead->step->kind != MORI_STEP_EXCHANGE && lead->step->kind != MORI_STEP_FETCH)
		index = 0;
	if (!lead->failure.error && !lead->end.final && !messages[index].data &&
	    mori_step_route(lead->step, parts, count, to, &messages[index]))
		fail_for_memory(lead);
	return messages[index];
}

static void share(struct lead *lead)
{
	struct mori_bootstrap *bootstrap = lead->bootstrap;
	int count = lead->own.end - lead->own.first;

	lead->shared = lead->has_group[lead->group] = true;
	if (!lead->failure.error && mori_step_route(lead->step, lead->from_members, count,
						    lead->own, &lead->from_groups[lead->group]))
		fail_for_memory(lead);
	for (int group = 0; group < lead->groups; group++) {
		struct mori_part message;

		if (group == lead->group)
			continue;
		message = message_for(lead, lead->from_members, count,
				      mori_group_ranks(bootstrap, group), lead->to_groups, group);
		if (!lead->end.final)
			mori_bootstrap_post_outcome(&bootstrap->leaders[group], lead->step->name,
						    &lead->failure, message.data, message.size);
	}
}

static void go_late(struct lead *lead)
{
	struct mori_bootstrap *bootstrap = lead->bootstrap;

	/* The others have given up on this group, and so it is its leader that was late. */
	if (!lead->shared && !own_missing(lead))
		bootstrap->missing[bootstrap->rank] = true;
	lead->late = true;
	lead->missing_le = htole64(own_missing(lead));
	lead->deadline = mori_now() + MORI_BOOTSTRAP_GRACE / 2;
	for (int group = 0; group < lead->groups; group++) {
		struct mori_bootstrap_link *link = &bootstrap->leaders[group];

		if (mori_bootstrap_is_sending(link) && !lead->is_late[group])
			bootstrap->missing[link->rank] = true;
		mori_bootstrap_post(link, lead->step->name, -ETIMEDOUT, MORI_FRAME_LATE,
				    &lead->missing_le, sizeof(lead->missing_le));
	}
}

static bool awaits_leaders(const struct lead *lead)
{
	for (int group = 0; group < lead->groups; group++)
		if (listens_to(lead, group) ||
		    mori_bootstrap_is_sending(&lead->bootstrap->leaders[group]))
			return true;
	return false;
}

static void collect(struct lead *lead)
{
	for (serve(lead, 0); !lead->end.final; serve(lead, lead->deadline)) {
		if (!lead->shared && !lead->told_late && !own_missing(lead))
			share(lead);
		if (lead->end.final || (lead->shared && !lead->told_late && !awaits_leaders(lead)))
			return;
		if (lead->told_late || mori_deadline_passed(lead->deadline))
			break;
	}
	if (lead->end.final)
		return;
	go_late(lead);
	while (!lead->end.final && awaits_leaders(lead) && !mori_deadline_passed(lead->deadline))
		serve(lead, lead->deadline);
	mori_bootstrap_fail_missing(lead->bootstrap, &lead->end);
}

/* All leaders report the lowest rank's failure. It says more than a timeout that it has caused. */
static void choose_outcome(const struct lead *lead, struct mori_bootstrap_outcome *outcome)
{
	*outcome = (struct mori_bootstrap_outcome){ 0 };
	for (int group = 0; group < lead->groups && !outcome->error; group++) {
		if (group == lead->group)
			*outcome = lead->failure;
		else if (lead->errors[group])
			mori_bootstrap_fail(outcome, lead->errors[group], false, "%s",
					    lead->from_groups[group].data);
	}
	if (lead->end.error)
		mori_bootstrap_fail(outcome, lead->end.error, true, "%s", lead->end.text);
}

/* Returns this rank's own result. */
static struct mori_part answer(struct lead *lead, struct mori_bootstrap_outcome *outcome)
{
	struct mori_bootstrap *bootstrap = lead->bootstrap;
	struct mori_part own = { 0 }, messages[MORI_BOOTSTRAP_GROUP] = { 0 };
	int count = lead->own.end - lead->own.first;

	choose_outcome(lead, outcome);
	for (int i = 0; i < count && !outcome->error; i++)
		if (bootstrap->members[i].fd >= 0)
			messages[i] =
				message_for(lead, lead->from_groups, lead->groups,
					    one_rank(lead->own.first + i), lead->to_members, i);
	if (!outcome->error && mori_step_route(lead->step, lead->from_groups, lead->groups,
					       one_rank(bootstrap->rank), &own))
		fail_for_memory(lead);
	choose_outcome(lead, outcome);
	for (int group = 0; outcome->final && group < lead->groups; group++)
		mori_bootstrap_post_outcome(&bootstrap->leaders[group], lead->step->name, outcome,
					    NULL, 0);
	mori_bootstrap_flush(bootstrap->leaders, lead->groups, 0);
	for (int i = 0; i < count; i++)
		mori_bootstrap_post_outcome(&bootstrap->members[i], lead->step->name, outcome,
					    messages[i].data, messages[i].size);
	mori_bootstrap_flush(bootstrap->members, count, mori_deadline_in(bootstrap->seconds));
	return own;
}

struct mori_part mori_step_lead(struct mori_bootstrap *bootstrap, const struct mori_step *step,
				struct mori_part own, struct mori_bootstrap_outcome *outcome)
{
	int group = mori_group_of(bootstrap->rank), place = bootstrap->rank % MORI_BOOTSTRAP_GROUP;
	struct lead lead = {
		bootstrap,
		step,
		group,
		mori_group_count(bootstrap),
		mori_group_ranks(bootstrap, group),
		{ 0, bootstrap->ranks },
		mori_deadline_in(bootstrap->seconds),
		.failed_rank = bootstrap->rank,
		.failure = *outcome,
	};
	struct mori_part result;

	for (int rank = lead.own.first; rank < lead.own.end; rank++)
		bootstrap->missing[rank] = rank != bootstrap->rank;
	for (int other = 0; other < lead.groups; other++)
		if (other != group)
			bootstrap->missing[bootstrap->leaders[other].rank] = true;
	lead.from_members[place] = own;
	collect(&lead);
	result = answer(&lead, outcome);
	lead.from_members[place].data = NULL;
	for (int i = 0; i < MORI_BOOTSTRAP_GROUP; i++) {
		free(lead.from_members[i].data);
		free(lead.to_members[i].data);
	}
	for (int i = 0; i < lead.groups; i++) {
		free(lead.from_groups[i].data);
		free(lead.to_groups[i].data);
	}
	return result;
}
