/* What a job's log shows beside its errors, and the row of the causes that this selects. */
#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/verbs.h>

#include "cli/collect/job_wordings.h"
#include "cli/model/qos.h"
#include "cli/rules/devices.h"
#include "cli/rules/job_causes.h"
#include "cli/rules/log.h"

#define LARGE_MR (2L << 30)

static const struct {
	const char *events;
	unsigned int signs;
} signs_of_events[] = {
	{ "job-one-node", MORI_JOB_ONE_NODE },
	{ "job-nodes", MORI_JOB_SEVERAL_NODES },
	{ "job-via-network,job-via-sockets", MORI_JOB_VIA_NETWORK },
	{ "job-rdma", MORI_JOB_USES_RDMA },
	{ "job-sockets", MORI_JOB_USES_SOCKETS },
	{ "job-tcp-asked", MORI_JOB_TCP_ASKED },
	{ "job-needs-device,job-wants-device", MORI_JOB_NEEDS_DEVICE | MORI_JOB_NO_DEVICE },
	{ "job-engine-error", MORI_JOB_NEEDS_DEVICE | MORI_JOB_TRANSFER_FAILED },
	{ "job-no-device", MORI_JOB_NO_DEVICE },
	{ "job-no-verbs,job-needs-verbs", MORI_JOB_NO_VERBS },
	{ "job-hca-set", MORI_JOB_HCA_SET },
	{ "job-link-local", MORI_JOB_LINK_LOCAL },
	{ "job-gpu-buffer", MORI_JOB_GPU_BUFFER },
	{ "job-no-peer-memory", MORI_JOB_NO_PEER_MEMORY },
	{ "job-iommu", MORI_JOB_NO_PASSTHROUGH },
	{ "job-loopback", MORI_JOB_LOOPBACK },
	{ "job-serving", MORI_JOB_WORKED },
	{ "job-working", MORI_JOB_WORKED | MORI_JOB_MOVED_DATA },
	{ "job-finished", MORI_JOB_FINISHED },
	{ "job-failed", MORI_JOB_FAILED },
	{ "job-completion,job-timeout,job-first-timeout,job-error,job-gpu-error,job-peer-lost",
	  MORI_JOB_TRANSFER_FAILED },
};

/* The snapshots of release 0.1 have ids where later ones have a call and a code. */
static const struct identity {
	const char *stored, *event, *call;
	long code;
} first_ids[] = {
	{ "job-retries", "job-completion", "", IBV_WC_RETRY_EXC_ERR },
	{ "job-region-memory", "job-call", "ibv_reg_mr", ENOMEM },
	{ "job-region", "job-call", "ibv_reg_mr", EINVAL },
};

static struct identity identify(const json_t *event)
{
	const char *id = mori_fact_text(event, EVENT_ID, "");

	for (size_t i = 0; i < ARRAY_SIZE(first_ids); i++)
		if (!strcmp(first_ids[i].stored, id))
			return first_ids[i];
	return (struct identity){ id, id, mori_fact_text(event, EVENT_NAME, ""),
				  mori_fact_int(event, EVENT_CODE, MORI_JOB_NO_CODE) };
}

bool mori_job_knows_event(const json_t *event)
{
	const char *id = identify(event).event;

	for (size_t i = 0; i < mori_job_wording_count; i++)
		if (mori_same(mori_job_wordings[i].event, id))
			return true;
	return false;
}

unsigned int mori_job_log_signs(const json_t *node)
{
	unsigned int signs = mori_has_hardware_nic(node) ? 0 : MORI_JOB_NO_RDMA_HERE;
	bool spans_hosts = false;

	mori_each_fact(event, mori_fact(node, NODE_LOG), LOG_EVENTS) {
		const char *id = mori_fact_text(event, EVENT_ID, "");

		for (size_t i = 0; i < ARRAY_SIZE(signs_of_events); i++)
			if (mori_list_has(signs_of_events[i].events, id))
				signs |= signs_of_events[i].signs;
		if (!strcmp(id, "job-async") &&
		    mori_fact_int(event, EVENT_CODE, MORI_JOB_NO_CODE) == IBV_EVENT_GID_CHANGE)
			signs |= MORI_JOB_GID_CHANGED;
		spans_hosts |= !strcmp(id, "job-sockets") &&
			       json_array_size(mori_fact(event, EVENT_HOSTS)) > 1;
	}
	/* Before 2.19, NCCL does not say how many nodes there are. */
	if (!(signs & MORI_JOB_ONE_NODE) && (spans_hosts || signs & MORI_JOB_VIA_NETWORK))
		signs |= MORI_JOB_SEVERAL_NODES;
	/* A server's collectives stay on one node while its KV cache goes to another. */
	if (signs & (MORI_JOB_SEVERAL_NODES | MORI_JOB_NEEDS_DEVICE))
		signs &= ~MORI_JOB_ONE_NODE;
	/* An old NCCL that never takes the network ran on one node. */
	if (signs & MORI_JOB_WORKED &&
	    !(signs & (MORI_JOB_SEVERAL_NODES | MORI_JOB_NEEDS_DEVICE)) &&
	    signs & MORI_JOB_USES_SOCKETS)
		signs |= MORI_JOB_ONE_NODE;
	return signs;
}

bool mori_job_log_is_of(const json_t *node, const char *host)
{
	const char *own = mori_fact_text(node, NODE_HOSTNAME, mori_fact_text(node, NODE_NAME, ""));
	size_t length = strcspn(own, ".");

	return host && length == strcspn(host, ".") && !strncasecmp(own, host, length);
}

/* Logs give no masks. Rails commonly differ within the first 24 bits. */
static bool in_other_subnets(const char *gid, const char *peer_gid)
{
	struct in6_addr own, peer;

	return inet_pton(AF_INET6, gid, &own) == 1 && inet_pton(AF_INET6, peer_gid, &peer) == 1 &&
	       IN6_IS_ADDR_V4MAPPED(&own) && IN6_IS_ADDR_V4MAPPED(&peer) &&
	       memcmp(own.s6_addr + 12, peer.s6_addr + 12, 3);
}

static unsigned int address_signs(const json_t *event)
{
	const char *gid = mori_fact_text(event, EVENT_GID, ""),
		   *peer = mori_fact_text(event, EVENT_PEER, "");
	unsigned int signs = 0;

	if (mori_starts_with(gid, "fe80:"))
		signs |= MORI_JOB_LINK_LOCAL;
	if (in_other_subnets(gid, mori_fact_text(event, EVENT_PEER_GID, "")))
		signs |= MORI_JOB_OTHER_SUBNET;
	if (mori_starts_with(peer, "127.") || mori_list_has("::1,localhost", peer))
		signs |= MORI_JOB_LOOPBACK;
	if (mori_starts_with(peer, "fe80:") || mori_starts_with(peer, "169.254.") ||
	    mori_starts_with(peer, "172.17.0."))
		signs |= MORI_JOB_LOCAL_ADDRESS;
	return signs;
}

static unsigned int provider_signs(const json_t *node, const char *provider)
{
	unsigned int signs = 0;

	/* An older snapshot does not say which provider it was. */
	if (!provider)
		return MORI_JOB_NEEDED_HERE;
	mori_each_vendor(vendor)
		if (!strcmp(vendor->provider, provider))
			signs = MORI_JOB_FABRIC_PROVIDER |
				(mori_has_hardware_nic(node) ? 0 : MORI_JOB_NEEDED_HERE);
	mori_each_fact(nic, node, NODE_NICS) {
		const struct mori_vendor_ops *vendor = mori_vendor_of(nic);

		if (mori_fact_true(nic, NIC_FABRIC) &&
		    (vendor ? !strcmp(vendor->provider, provider)
			    : mori_starts_with(mori_fact_text(nic, DEVICE_DRIVER, ""), provider) ||
				      mori_starts_with(mori_fact_text(nic, NIC_NAME, ""),
						       provider)))
			signs |= MORI_JOB_NEEDED_HERE;
	}
	return signs;
}

static bool names_only_unused_nics(const json_t *node, const json_t *event)
{
	json_t *devices = mori_fact(event, EVENT_DEVICES);

	mori_each(device, devices)
		if (!mori_fact_false(mori_log_find_nic(node, mori_json_text(device, "", "")),
				     NIC_FABRIC))
			return false;
	return json_array_size(devices);
}

unsigned int mori_job_event_signs(const json_t *node, const json_t *event)
{
	unsigned int signs = address_signs(event) |
			     provider_signs(node, mori_fact_text(event, EVENT_NAME, NULL));

	if (names_only_unused_nics(node, event))
		signs |= MORI_JOB_UNUSED_HERE;
	if (mori_fact_int(event, EVENT_SIZE, -1) > LARGE_MR)
		signs |= MORI_JOB_LARGE;
	if (mori_fact_true(event, EVENT_RETRIED))
		signs |= MORI_JOB_RETRIED;
	if (mori_fact_count(event, EVENT_FALLS) > 1)
		signs |= MORI_JOB_FLAPPED;
	if (mori_fact_true(event, EVENT_RECOVERED))
		signs |= MORI_JOB_RECOVERED;
	return signs;
}

static bool has_code(const struct mori_job_cause *cause, long code)
{
	for (size_t i = 0; i < ARRAY_SIZE(cause->codes) && cause->codes[i]; i++)
		if (cause->codes[i] == code)
			return true;
	return !cause->codes[0];
}

static const struct mori_job_cause *find_row(const struct mori_job_cause *table, struct identity is,
					     unsigned int signs)
{
	for (const struct mori_job_cause *cause = table; cause->event; cause++)
		if (!strcmp(cause->event, is.event) && has_code(cause, is.code) &&
		    (!cause->calls || mori_rule_matches(is.call, cause->calls)) &&
		    (!cause->when || cause->when & signs) &&
		    (!cause->and_when || cause->and_when & signs) && !(cause->unless & signs))
			return cause;
	return NULL;
}

const struct mori_job_cause *mori_job_cause_of(const json_t *event, unsigned int signs)
{
	const struct mori_job_cause *cause = find_row(mori_job_rdma_causes, identify(event), signs);

	return cause ? cause : find_row(mori_job_host_causes, identify(event), signs);
}
