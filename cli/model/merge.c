/* Several snapshots as one run. A node that is in two stands twice, so that nothing is lost. */
#include "cli/model/run.h"
#include "cli/util/command.h"
#include "runtime/base/root.h"

static void add_node(struct mori_run *run, json_t *node, const char *path)
{
	const char *name = mori_fact_text(node, NODE_NAME, "?"), *slash = strrchr(path, '/');
	json_t *namesake = mori_fact_find(run->facts, RUN_NODES, NODE_NAME, name);
	MORI_AUTO_FREE char *alias = mori_format("%s@%s", name, slash ? slash + 1 : path);

	if (mori_nodes_are_one(namesake, node))
		mori_fact_set_text(node, NODE_TWIN, name);
	mori_run_add_node(run, json_incref(node), alias);
}

/* A team has the number of its first agent. */
static void renumber_team(json_t *node, enum mori_fact team, int first_agent)
{
	long number = mori_fact_int(node, team, -1);

	if (number >= 0 && number < INT_MAX)
		mori_fact_set_int(node, team, number + first_agent);
}

static void add_mesh(struct mori_mesh *mesh, const struct mori_mesh *other, int first_node)
{
	MORI_AUTO_JSON json_t *described = mori_mesh_to_json(other);
	int first_port = mesh->port_count;

	mesh->tcp = other->tcp;
	mesh->perftest |= other->perftest;
	mori_each(agent, mori_json(described, "sides"))
		mori_mesh_add_described_agent(mesh, agent,
					      first_node + other->agents[agent_index].node);
	for (int i = 0; i < other->probe_count; i++) {
		struct mori_probe probe = other->probes[i];

		probe.from += first_port;
		probe.to += first_port;
		probe.detail = probe.detail ? mori_format("%s", probe.detail) : NULL;
		mori_mesh_add_probe(mesh, &probe);
	}
}

bool mori_run_merge(struct mori_run *run, const char *path)
{
	int first_node = (int)mori_run_size(run);
	struct mori_run other;

	if (!mori_run_load(&other, path))
		return false;
	if (run->mesh.agent_count && other.mesh.agent_count && run->mesh.tcp != other.mesh.tcp) {
		mori_complain(
			"%s and the snapshots before it were not probed over the same transport",
			path);
		mori_run_free(&other);
		return false;
	}
	mori_each_fact(node, other.facts, RUN_NODES) {
		renumber_team(node, EXERCISE_TEAM, run->mesh.agent_count);
		renumber_team(node, RCCL_TEAM, run->mesh.agent_count);
		add_node(run, node, path);
	}
	if (other.mesh.agent_count)
		add_mesh(&run->mesh, &other.mesh, first_node);
	if (mori_fact_true(other.facts, RUN_INCAST))
		mori_fact_set_bool(run->facts, RUN_INCAST, true);
	json_array_extend(mori_fact(run->facts, RUN_PROBLEMS),
			  mori_fact(other.facts, RUN_PROBLEMS));
	mori_run_free(&other);
	return true;
}

static bool add_file(struct mori_run *run, const char *path)
{
	return run->facts ? mori_run_merge(run, path) : mori_run_load(run, path);
}

static bool add_folder(struct mori_run *run, const char *folder)
{
	MORI_AUTO_NAMES struct mori_names files = { 0 };
	int err = mori_root_list("", &files, "%s", folder), count = 0;
	bool added = true;

	for (size_t i = 0; i < files.count && added; i++) {
		MORI_AUTO_FREE char *path = NULL;

		if (!mori_same(strrchr(files.names[i], '.'), ".json"))
			continue;
		path = mori_format("%s/%s", folder, files.names[i]);
		added = add_file(run, path);
		count++;
	}
	if (err)
		mori_complain("cannot read %s: %s", folder, strerror(-err));
	else if (!count)
		mori_complain("the folder %s has no snapshot named *.json", folder);
	return added && count;
}

bool mori_run_load_all(struct mori_run *run, const char *const *paths, int count)
{
	bool added = true;

	*run = (struct mori_run){ 0 };
	for (int i = 0; i < count && added; i++) {
		struct stat status;
		bool folder = strcmp(paths[i], "-") && !stat(paths[i], &status) &&
			      S_ISDIR(status.st_mode);

		added = folder ? add_folder(run, paths[i]) : add_file(run, paths[i]);
	}
	if (!added && run->facts)
		mori_run_free(run);
	return added;
}
