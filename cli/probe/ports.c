/* Opening each agent's ports with a job's traffic class, and describing them in the mesh. */
#include "cli/analysis/class.h"
#include "cli/analysis/speed.h"
#include "cli/probe/gather.h"
#include "cli/util/parallel.h"
#include "cli/util/progress.h"
#include "runtime/topo/topo.h"

#define OPENING_AT_ONCE 256

struct opening {
	const struct mori_gathering *gathering;
	struct mori_survey *survey;
	int count;
	json_t **replies;
};

static long variable(const json_t *node, const char *name, long fallback)
{
	mori_parse_long(mori_node_env(node, name, ""), 0, INT_MAX, &fallback);
	return fallback;
}

static json_t *describe_path(const struct mori_run *run, const json_t *node, const json_t *nic)
{
	struct mori_class class = mori_class_for_probes(run, node);
	json_t *path = json_pack("{sisi}", "sl", class.service_level, "tc", class.traffic_class);

	mori_json_set_text(path, "name", mori_fact_text(nic, NIC_NAME, NULL));
	mori_json_set_int(path, "gid_index", variable(node, "MORI_IB_GID_INDEX", MORI_GID_BEST));
	mori_json_set_int(path, "pkey_index", variable(node, "MORI_IB_PKEY_INDEX", 0));
	mori_json_set_int(path, "mtu", variable(node, "MORI_IB_PATH_MTU", 0));
	return path;
}

/* This process uses the interface that leads to the other nodes, or else loopback. */
static const char *address_of_others(const struct opening *opening)
{
	for (int i = 0; i < opening->count; i++)
		if (!opening->survey->members[i].peer->is_local &&
		    opening->survey->members[i].address)
			return opening->survey->members[i].address;
	return "127.0.0.1";
}

static char *describe_gpu_user(const struct opening *opening, const json_t *node)
{
	json_t *user = json_array_get(mori_fact(node, NODE_GPU_USERS), 0);

	if (!user || opening->gathering->force)
		return NULL;
	return mori_format("a GPU is in use by %s (pid %ld)", mori_fact_text(user, USER_NAME, "?"),
			   mori_fact_int(user, USER_PID, -1));
}

static void open_member(const struct opening *opening, int index)
{
	struct mori_member *member = &opening->survey->members[index];
	json_t *node = mori_run_node(opening->survey->run, member->node);
	json_t *request = json_object(), *nics = mori_json_add_array(request, "nics");
	MORI_AUTO_JSON json_t *gpus = NULL;
	MORI_AUTO_FREE char *busy = describe_gpu_user(opening, node);

	if (member->peer->is_local)
		mori_json_set_text(request, "toward", address_of_others(opening));
	if (opening->gathering->tcp) {
		json_object_set_new(request, "tcp",
				    describe_path(opening->survey->run, node, NULL));
		mori_json_set_text(mori_json(request, "tcp"), "names", opening->gathering->devices);
	} else {
		mori_each_fabric_nic(nic, node)
			json_array_append_new(nics, describe_path(opening->survey->run, node, nic));
	}
	opening->replies[index] = mori_peer_call(member->peer, "open", request);
	member->address = mori_format("%s", mori_json_text(opening->replies[index], "address", ""));
	if (opening->count > 1 && !opening->gathering->tcp && !opening->gathering->no_gpu_memory &&
	    !busy)
		gpus = mori_peer_call(member->peer, "open-gpus", NULL);
	mori_each(port, mori_json(opening->replies[index], "ports")) {
		json_object_set(port, "gpu", json_array_get(mori_json(gpus, "ports"), port_index));
		if (busy)
			mori_json_set_text(mori_json_add_object(port, "gpu"), "skipped", busy);
	}
}

static void open_if_remote(void *context, int index)
{
	const struct opening *opening = context;

	if (!opening->survey->members[index].peer->is_local)
		open_member(opening, index);
}

static char *describe_users(json_t *node)
{
	mori_each_fabric_nic(nic, node) {
		json_t *user = json_array_get(mori_fact(nic, NIC_USERS), 0);

		if (user)
			return mori_format("%s is in use by %s (pid %ld)",
					   mori_fact_text(nic, NIC_NAME, "?"),
					   mori_fact_text(user, USER_NAME, "?"),
					   mori_fact_int(user, USER_PID, -1));
	}
	return NULL;
}

/* Probes to such an address reach either NIC, and their failures would be blamed on cables. */
static void withhold_if_duplicate(const struct opening *opening, const json_t *nic, json_t *port)
{
	const char *address =
		mori_fact_text(mori_fact(nic, NIC_FORCED_GID), GID_ADDRESS,
			       mori_fact_text(mori_fact(nic, NIC_GID), GID_ADDRESS, ""));
	json_t *duplicate = json_object_get(opening->gathering->duplicates, address);

	if (duplicate && !mori_json(port, "error"))
		json_object_set(port, "error", duplicate);
}

static void add_agent(const struct opening *opening, int index)
{
	struct mori_run *run = opening->survey->run;
	json_t *node = mori_run_node(run, opening->survey->members[index].node);
	bool tcp = opening->gathering->tcp;

	mori_mesh_add_agent(&run->mesh, opening->survey->members[index].node);
	run->mesh.agents[index].gpus_busy = describe_gpu_user(opening, node);
	if (!tcp && !opening->gathering->force)
		run->mesh.agents[index].untimed = describe_users(node);
	mori_each(port, mori_json(opening->replies[index], "ports")) {
		json_t *nic = tcp ? NULL : mori_node_nic(node, mori_json_text(port, "name", ""));
		bool software = tcp || mori_fact_true(nic, NIC_SOFTWARE);

		withhold_if_duplicate(opening, nic, port);
		mori_json_set_bool(port, "software", software);
		mori_json_set_text(port, "subnet",
				   mori_fact_text(mori_fact(nic, NIC_GID), GID_SUBNET, NULL));
		mori_json_set_real(port, "rate_gbps",
				   software ? 0 : MAX(mori_fact_real(nic, NIC_GBPS, -1), 0));
		mori_json_set_real(port, "allowed_gbps",
				   software ? 0 : mori_allowed_gbps(node, nic));
		if (port_index < MORI_MAX_PORTS)
			mori_mesh_add_port(&run->mesh, port);
	}
	json_decref(opening->replies[index]);
}

void mori_gather_ports(const struct mori_gathering *gathering, struct mori_survey *survey,
		       int count)
{
	struct opening opening = { gathering, survey, count, mori_alloc(count, sizeof(json_t *)) };

	mori_progress("Opening the NICs");
	mori_parallel(count, OPENING_AT_ONCE, open_if_remote, &opening);
	for (int i = 0; i < count; i++)
		if (survey->members[i].peer->is_local)
			open_member(&opening, i);
	for (int i = 0; i < count; i++)
		add_agent(&opening, i);
	free(opening.replies);
}
