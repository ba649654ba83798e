/*
 * The links that steps take down. A driver returns while its link still trains, and whatever runs
 * after setup, such as slurmd's health check, would find the port down.
 */
#include <poll.h>

#include "cli/collect/node.h"
#include "cli/collect/setup_records.h"
#include "cli/setup/journal.h"
#include "runtime/base/clock.h"
#include "runtime/base/root.h"
#include "runtime/base/socket.h"

#define DEFAULT_WAIT_SECONDS 60
/* The kernel learns of a fall from a firmware event, some time after the step has returned. */
#define FALL_SECONDS 0.5
#define LOOK_AGAIN_MS 50

static const char *gid_kind(bool roce_v2, bool link_local, const char *address)
{
	return !roce_v2		      ? "RoCE v1"
	       : link_local	      ? "link-local"
	       : strchr(address, ':') ? "IPv6"
				      : "IPv4";
}

json_t *mori_link_describe(const json_t *facts)
{
	const json_t *gid = mori_fact(facts, NIC_GID);

	if (!mori_fact_is(facts, NIC_STATE, "ACTIVE"))
		return NULL;
	/* DHCP may hand out another address, so only the kind has to come back. */
	return json_pack("{ss?}", "gid",
			 gid ? gid_kind(mori_fact_true(gid, GID_ROCE_V2),
					mori_fact_true(gid, GID_LINK_LOCAL),
					mori_fact_text(gid, GID_ADDRESS, ""))
			     : NULL);
}

/* Returns -1 if the NIC does not count them. */
static long count_downs(const struct mori_setup *setup, const json_t *link)
{
	MORI_AUTO_JSON json_t *counters =
		mori_counters_read(&setup->target.node, mori_json(link, "nic"));

	return mori_fact_int(counters, COUNTER_LINK_DOWNS, -1);
}

static bool has_carrier(const struct mori_setup *setup, const json_t *netdev)
{
	long carrier;

	return !mori_root_read_long(setup->target.node.root, &carrier, "/sys/class/net/%s/carrier",
				    mori_json_text(netdev, "", "")) &&
	       carrier;
}

/* A link has the "nic"'s facts and the "members" that were up, and what is "expected" back. */
static json_t *find_link(struct mori_setup *setup, const char *pci)
{
	json_t *nic = mori_fact_find(setup->node, NODE_NICS, DEVICE_PCI, pci), *link, *members;

	if (!setup->links)
		setup->links = json_object();
	link = json_object_get(setup->links, pci);
	if (link || !nic)
		return link;
	link = mori_json_add_object(setup->links, pci);
	json_object_set(link, "nic", nic);
	json_object_set_new(link, "expected", mori_link_describe(nic));
	mori_json_set_int(link, "downs", count_downs(setup, link));
	mori_json_set_int(link, "first", mori_read_uptime(setup->target.node.root));
	json_object_set_new(link, "earlier", mori_flaps_of(setup->target.node.root, pci));
	members = mori_json_add_array(link, "members");
	mori_each_fact(port, nic, NIC_PORTS)
		if (has_carrier(setup, port))
			json_array_append(members, port);
	return link;
}

void mori_links_expect(struct mori_setup *setup, json_t *states)
{
	mori_each(state, states) {
		json_t *link = find_link(setup, mori_json_text(state, "pci", ""));

		if (!mori_json(link, "expected"))
			json_object_set(link, "expected", mori_json(state, "link"));
	}
}

/*
 * A step explains at most one link loss. Its flap is recorded beforehand, for a diagnose that runs
 * meanwhile; once the links are @back, a flap that the NIC did not count is removed.
 */
static void record_flaps(const struct mori_setup *setup, bool back)
{
	json_t *record = mori_flaps_load(setup->target.node.root), *link;
	json_t *nics = mori_json(record, "nics");
	bool any = false;
	const char *pci;
	MORI_AUTO_FREE char *text = NULL;

	json_object_foreach(setup->links, pci, link) {
		long count = mori_json_int(link, "flaps", 0),
		     before = mori_json_int(link, "downs", -1);
		long first = mori_json_int(link, "first", 0);
		json_t *earlier = mori_json(link, "earlier");

		if (!count)
			continue;
		any = true;
		if (back && before >= 0)
			count = MIN(count, count_downs(setup, link) - before);
		json_object_del(nics, pci);
		if (count <= 0) {
			json_object_set(nics, pci, earlier);
			continue;
		}
		json_object_set_new(
			nics, pci,
			mori_flaps_record(count + (int)mori_fact_count(earlier, FLAPS_COUNT),
					  mori_fact_int(earlier, FLAPS_FIRST, first),
					  mori_read_uptime(setup->target.node.root)));
	}
	text = any && json_object_size(nics) ? json_dumps(record, JSON_COMPACT) : NULL;
	if (text)
		mori_store_save(setup, MORI_FLAPS_FILE, text);
	else if (any)
		mori_store_remove(setup, MORI_FLAPS_FILE);
	json_decref(record);
}

void mori_links_before_step(struct mori_setup *setup, const struct mori_step *step)
{
	json_t *link = find_link(setup, step->nic->pci);

	mori_json_set_bool(link, "changed", true);
	if (step->flags & (MORI_STEP_FLAPS | MORI_STEP_LINK_DOWN)) {
		mori_json_set_int(link, "flaps", mori_json_int(link, "flaps", 0) + 1);
		record_flaps(setup, false);
	}
	if (step->flags & MORI_STEP_LINK_DOWN)
		json_object_del(link, "expected");
}

void mori_links_after_step(struct mori_setup *setup, const struct mori_step *step, bool done)
{
	json_t *link = find_link(setup, step->nic->pci);

	if (step->flags & MORI_STEP_FLAPS)
		setup->fall_deadline = mori_deadline_in(FALL_SECONDS);
	if (step->flags & MORI_STEP_LINK_UP && done && !mori_json(link, "expected"))
		json_object_set_new(link, "expected", json_pack("{ss}", "gid", "any"));
}

static bool has_gid(const char *root, const json_t *nic, const char *kind)
{
	char address[INET6_ADDRSTRLEN];
	struct mori_gid gid;

	return !mori_gid_read(root, mori_fact_text(nic, NIC_NAME, ""),
			      mori_fact_int(nic, NIC_PORT, 1), MORI_GID_BEST, &gid) &&
	       (!strcmp(kind, "any") || !strcmp(kind, "link-local") ||
		!strcmp(kind, gid_kind(gid.roce_v2, mori_gid_is_link_local(&gid),
				       mori_address_text(gid.bytes, address))) ||
		(gid.roce_v2 && !strcmp(kind, "RoCE v1")));
}

/* New text: what @link still lacks; or NULL. */
static char *find_missing(const struct mori_setup *setup, const json_t *link)
{
	const char *root = setup->target.node.root,
		   *kind = mori_json_text(link, "expected.gid", NULL);
	const json_t *nic = mori_json(link, "nic");
	char state[32];

	if (!mori_json_true(link, "changed") || !mori_json(link, "expected"))
		return NULL;
	mori_root_read(root, state, sizeof(state), "/sys/class/infiniband/%s/ports/%ld/state",
		       mori_fact_text(nic, NIC_NAME, ""), mori_fact_int(nic, NIC_PORT, 1));
	if (!mori_same(strchr(state, ' '), " ACTIVE"))
		return mori_format("its port is%s, not ACTIVE",
				   strchr(state, ' ') ? strchr(state, ' ') : " gone");
	mori_each(member, mori_json(link, "members"))
		if (!has_carrier(setup, member))
			return mori_format("its interface %s has no carrier",
					   mori_json_text(member, "", ""));
	if (kind && !has_gid(root, nic, kind))
		return strcmp(kind, "any") ? mori_format("its %s GID has not come back", kind)
					   : mori_format("it has no GID");
	return NULL;
}

static bool may_yet_fall(const struct mori_setup *setup, const json_t *link)
{
	return mori_json(link, "flaps") && mori_json(link, "expected") &&
	       !mori_deadline_passed(setup->fall_deadline) &&
	       count_downs(setup, link) - mori_json_int(link, "downs", 0) <
		       mori_json_int(link, "flaps", 0);
}

static int count_not_ready(const struct mori_setup *setup, bool *settled)
{
	const char *pci;
	json_t *link;
	int count = 0;

	*settled = true;
	json_object_foreach(setup->links, pci, link) {
		MORI_AUTO_FREE char *missing = NULL;

		*settled &= !may_yet_fall(setup, link);
		missing = find_missing(setup, link);
		count += missing != NULL;
	}
	return count;
}

double mori_links_seconds(const struct mori_setup *setup)
{
	return setup->wait_given ? setup->wait_seconds : DEFAULT_WAIT_SECONDS;
}

bool mori_links_await(struct mori_setup *setup)
{
	double seconds = mori_links_seconds(setup);
	int64_t deadline = mori_deadline_in(seconds);
	int signals = mori_setup_signals(), not_ready;
	bool settled, announced = false, whole = true;
	const char *pci;
	json_t *link;

	if (!setup->links)
		return true;
	while (((not_ready = count_not_ready(setup, &settled)) &&
		!mori_deadline_passed(deadline)) ||
	       !settled) {
		if (signals != mori_setup_signals())
			break;
		if (not_ready && !announced)
			mori_setup_print(setup, MORI_SETUP_PROGRESS,
					 "waiting up to %g s for %d link%s", seconds, not_ready,
					 not_ready == 1 ? "" : "s");
		announced |= not_ready;
		poll(NULL, 0, LOOK_AGAIN_MS);
	}
	record_flaps(setup, true);
	json_object_foreach(setup->links, pci, link) {
		const char *name = mori_fact_text(mori_json(link, "nic"), NIC_NAME, pci);
		MORI_AUTO_FREE char *missing = find_missing(setup, link);

		if (missing && signals != mori_setup_signals())
			mori_setup_fail(setup, "%s: the wait was interrupted, and %s", name,
					missing);
		else if (missing)
			mori_setup_fail(
				setup,
				"%s: after %g s %s; check its switch port and its addresses, "
				"or allow more time with --wait",
				name, seconds, missing);
		whole &= !missing;
	}
	json_decref(setup->links);
	setup->links = NULL;
	return whole;
}
