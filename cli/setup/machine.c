/* Finding and reading the NICs that setup may change. */
#include <mori/base.h>
#include <poll.h>

#include "cli/collect/setup_records.h"
#include "cli/setup/journal.h"
#include "runtime/base/clock.h"
#include "runtime/base/identity.h"
#include "vendors/link.h"

#define LOOK_AGAIN_MS 500

static json_t *list_choices(const struct mori_topo *topo)
{
	json_t *choices = json_array();

	for (int choice = 1; topo->basis == MORI_FABRIC_TIE && choice <= (int)topo->nic_count;
	     choice++) {
		MORI_AUTO_TEXT struct mori_text names = { 0 }, word = { 0 };
		bool exists = false;

		for (const struct mori_nic *nic = topo->nics; nic < topo->nics + topo->nic_count;
		     nic++) {
			if (nic->incidental || (nic->tie_choice && nic->tie_choice != choice))
				continue;
			mori_text_item(&names, ",", "%s", nic->name);
			exists |= nic->tie_choice;
		}
		mori_text_quote(&word, mori_text_get(&names));
		if (exists)
			json_array_append_new(choices, mori_json_new_text(mori_text_get(&word)));
	}
	return choices;
}

/* Only the collectors that setup needs: the others would read the kernel's log and the GPUs. */
static bool collect(struct mori_setup *setup)
{
	const struct mori_node_options *options = &setup->target.node;
	struct mori_topo topo;
	struct mori_collection node = { .options = options, .root = options->root, .topo = &topo };
	char id[MORI_NODE_ID_SIZE];

	json_decref(setup->node);
	node.facts = setup->node = json_object();
	if (mori_node_read_topo(options, &topo)) {
		mori_setup_fail(setup, "cannot list the NICs: %s", mori_last_error());
		return false;
	}
	mori_fact_read(node.facts, NODE_NAME, node.root, "/proc/sys/kernel/hostname");
	mori_fact_set_text(node.facts, NODE_ID, mori_node_id(node.root, id) ? NULL : id);
	mori_collect_host(&node);
	mori_collect_nics(&node);
	mori_collect_users(&node);
	mori_collect_setup_records(&node);
	mori_fact_set(node.facts, NODE_ENV, mori_node_job_env());
	mori_collect_choice(&node);
	json_decref(setup->tied_lists);
	setup->tied_lists = list_choices(&topo);
	setup->gpu_count = topo.gpu_count;
	mori_topo_free(&topo);
	return true;
}

/* Returns -1 while a NIC may yet come up. An interface that is down waits for setup to raise it. */
static int count_nics_that_are_ready(const struct mori_setup *setup)
{
	const struct mori_machine machine = { setup->target.node.root, setup->target.node.live };
	const json_t *node = setup->node;
	int count = 0;

	mori_each_fact(nic, node, NODE_NICS) {
		if (mori_fact_true(nic, NIC_FABRIC) && !mori_fact_is(nic, NIC_STATE, "ACTIVE") &&
		    (!mori_fact_true(nic, NIC_HAS_DEVICE) ||
		     mori_link_is_up(&machine, mori_fact_text(nic, NIC_NETDEV, ""))))
			return -1;
		count += mori_fact_true(nic, NIC_FABRIC);
	}
	return json_array_size(mori_fact(node, CHOICE_ABSENT)) ? -1 : count;
}

int mori_setup_find_any_nics(struct mori_setup *setup)
{
	/* Only the first look waits. */
	int64_t deadline = mori_deadline_in(setup->node ? 0 : setup->wait_seconds);

	while (true) {
		if (!collect(setup))
			return MORI_EXIT_INCOMPLETE;
		if (count_nics_that_are_ready(setup) > 0 || mori_deadline_passed(deadline))
			break;
		poll(NULL, 0, MIN(LOOK_AGAIN_MS, mori_deadline_ms(deadline)));
	}
	mori_reading_free(&setup->reading);
	mori_reading_start(&setup->target.node, setup->node, &setup->reading);
	return MORI_EXIT_OK;
}

int mori_setup_find_nics(struct mori_setup *setup)
{
	int status = mori_setup_find_any_nics(setup);
	json_t *absent;

	if (status)
		return status;
	/* Without --wait an unknown name is a typo; with --wait, the NIC did not appear in time. */
	absent = json_array_get(mori_fact(setup->node, CHOICE_ABSENT), 0);
	if (absent && !setup->wait_seconds) {
		mori_setup_fail(setup, "there is no NIC named '%s'; nothing was changed",
				mori_json_text(absent, "", ""));
		return MORI_EXIT_USAGE;
	}
	if (mori_count_fabric_functions(setup->node))
		return MORI_EXIT_OK;
	mori_setup_fail(setup, "this node has no fabric NIC; 'mori diagnose' may tell why");
	return MORI_EXIT_INCOMPLETE;
}

void mori_setup_read(struct mori_setup *setup)
{
	mori_reading_take(&setup->reading);
	mori_reading_to_facts(&setup->reading, setup->node);
}

void mori_setup_free(struct mori_setup *setup)
{
	if (setup->site)
		mori_setup_free(setup->site);
	free(setup->site);
	mori_reading_free(&setup->reading);
	json_decref(setup->profile);
	json_decref(setup->node);
	json_decref(setup->tied_lists);
	json_decref(setup->out);
	json_decref(setup->unrestored);
	json_decref(setup->saved);
	json_decref(setup->links);
	mori_store_unlock(setup);
}

/* Lists the fabric's NICs of @named's vendor; false unless @named is among them. */
static bool find_siblings(struct mori_setup *site, const struct mori_vendor_nic *named)
{
	site->target.node.devices = "^";
	if (!collect(site))
		return false;
	mori_each_fact(nic, site->node, NODE_NICS)
		if (!mori_fact_is(nic, NIC_VENDOR, named->vendor->name))
			mori_fact_set_bool(nic, NIC_FABRIC, false);
	mori_reading_start(&site->target.node, site->node, &site->reading);
	return mori_fact_true(mori_node_nic(site->node, named->name), NIC_FABRIC);
}

/* A replaced or drifted card is set up alone, and a job has one class for all its NICs. */
void mori_setup_read_site(struct mori_setup *setup)
{
	const struct mori_vendor_nic *named = setup->reading.nics;
	struct mori_setup site = { setup->printer, .target = setup->target,
				   .out = json_incref(setup->out) };
	struct mori_desired desired;

	if (setup->reading.count && mori_node_device_list(&setup->target.node) &&
	    mori_setup_desired(setup, named->vendor).source != MORI_DESIRED_PROFILE &&
	    find_siblings(&site, named) && site.reading.count > setup->reading.count) {
		mori_setup_read(&site);
		desired = mori_setup_desired(&site, named->vendor);
		if (desired.source == MORI_DESIRED_SITE &&
		    (2 * desired.choice.carriers > desired.choice.lossless_nics ||
		     desired.choice.evidence >= MORI_EVIDENCE_RECORD)) {
			setup->site = memcpy(mori_alloc(1, sizeof(site)), &site, sizeof(site));
			return;
		}
	}
	mori_setup_free(&site);
}
