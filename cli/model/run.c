#include "cli/model/run.h"

#include <time.h>

#include "cli/util/command.h"
#include "cli/util/input.h"
#include "cli/util/output.h"

#define SNAPSHOT_FORMAT "mori-snapshot"
#define SNAPSHOT_VERSION 1
#define MAX_SNAPSHOT_SIZE (UINT64_C(2) << 30)
#define MAX_NODES 32768
#define MAX_NICS 2048
#define MAX_GPUS 128
#define MAX_LIST 65536

json_t *mori_port_facts(const struct mori_run *run, int port)
{
	return mori_run_node(run, run->mesh.agents[run->mesh.ports[port].agent].node);
}

const char *mori_port_node(const struct mori_run *run, int port)
{
	return mori_fact_text(mori_port_facts(run, port), NODE_NAME, "?");
}

void mori_run_start(struct mori_run *run)
{
	*run = (struct mori_run){ .facts = json_pack("{sssisIs{}s[]s[]}", "format", SNAPSHOT_FORMAT,
						     "version", SNAPSHOT_VERSION, "time",
						     (json_int_t)time(NULL), "settings", "problems",
						     "nodes") };
}

void mori_run_free(struct mori_run *run)
{
	json_decref(run->facts);
	mori_mesh_free(&run->mesh);
	run->facts = NULL;
}

int mori_run_add_node(struct mori_run *run, json_t *facts, const char *alias)
{
	json_t *nodes = mori_fact(run->facts, RUN_NODES);
	const char *name = mori_fact_text(facts, NODE_NAME, NULL);

	if (!name || mori_fact_find(run->facts, RUN_NODES, NODE_NAME, name))
		mori_fact_set_text(facts, NODE_NAME, alias);
	if (mori_fact_find(run->facts, RUN_NODES, NODE_NAME, mori_fact_text(facts, NODE_NAME, "")))
		mori_fact_set_format(facts, NODE_NAME, "%s#%zu", alias, json_array_size(nodes) + 1);
	json_array_append_new(nodes, facts);
	return json_array_size(nodes) - 1;
}

bool mori_nodes_are_one(const json_t *a, const json_t *b)
{
	return mori_fact_same(a, b, NODE_ID) &&
	       !strcmp(mori_fact_text(a, HOST_NETWORK_NAMESPACE, ""),
		       mori_fact_text(b, HOST_NETWORK_NAMESPACE, ""));
}

void mori_run_add_problem(struct mori_run *run, const char *node, const char *message,
			  const char *fix)
{
	json_t *problem = mori_json_append_object(mori_fact(run->facts, RUN_PROBLEMS));

	mori_fact_set_text(problem, PROBLEM_NODE, node);
	mori_fact_set_text(problem, PROBLEM_MESSAGE, message);
	mori_fact_set_text(problem, PROBLEM_FIX, fix);
}

bool mori_run_save(const struct mori_run *run, const char *path)
{
	MORI_AUTO_JSON json_t *snapshot = json_copy(run->facts);
	MORI_AUTO_TEXT struct mori_text text = { 0 };
	MORI_AUTO_FREE char *dump = NULL;

	if (run->mesh.agent_count)
		json_object_set_new(snapshot, "mesh", mori_mesh_to_json(&run->mesh));
	dump = json_dumps(snapshot, JSON_INDENT(1));
	mori_text_add(&text, "%s\n", dump);
	return mori_write_file(path, text.data, text.length);
}

static json_t *read_json(const char *path)
{
	struct mori_input *input = mori_input_open(mori_input_stream(path), MAX_SNAPSHOT_SIZE);
	json_error_t error;
	json_t *value = mori_input_json(input, &error);

	if (*input->problem)
		mori_complain("cannot read %s: %s", path, input->problem);
	else if (!value)
		mori_complain("%s is damaged, or is not a snapshot: line %d: %s", path, error.line,
			      error.text);
	mori_input_close(input);
	return value;
}

static bool nodes_are_whole(json_t *nodes)
{
	mori_each(node, nodes)
		if (!mori_fact_text(node, NODE_NAME, NULL) || !mori_fact_stored(node, NODE_NICS))
			return false;
	return json_is_array(nodes);
}

static bool has_long_list(json_t *value)
{
	bool found = MAX(json_array_size(value), json_object_size(value)) > MAX_LIST;
	const char *key;
	json_t *member;

	mori_each(item, value)
		found = found || has_long_list(item);
	json_object_foreach(value, key, member)
		found = found || has_long_list(member);
	return found;
}

/* Rules compare a node's parts with each other, so their number has a limit. */
static bool is_too_large(const char *path, json_t *nodes)
{
	const char *what = json_array_size(nodes) > MAX_NODES ? "nodes" : NULL;
	int most = MAX_NODES;

	mori_each(node, what ? NULL : nodes) {
		if (json_array_size(mori_fact(node, NODE_NICS)) > MAX_NICS) {
			what = "NICs in a node";
			most = MAX_NICS;
		} else if (json_array_size(mori_fact(node, NODE_GPUS)) > MAX_GPUS) {
			what = "GPUs in a node";
			most = MAX_GPUS;
		} else if (has_long_list(node)) {
			what = "entries in one fact";
			most = MAX_LIST;
		}
	}
	if (what)
		mori_complain("%s has more than %d %s", path, most, what);
	return what;
}

static void infer_needs_root(json_t *record, enum mori_fact fact)
{
	json_t *unread = mori_fact_stored(record, fact), *fix = json_object_get(unread, "fix");

	if (strstr(mori_fact_why(record, fact), " root") ||
	    strstr(mori_json_text(fix, "", ""), " root"))
		mori_unread_needs_root(unread);
}

/* Release 0.1 said only in words that root could have read a fact. */
static void migrate_node(json_t *node)
{
	const char *address;
	json_t *function;

	infer_needs_root(node, NODE_LOG);
	json_object_foreach(mori_fact(node, NODE_PCI), address, function)
		infer_needs_root(function, PCIE_CONFIG);
	mori_each_fact(nic, node, NODE_NICS) {
		infer_needs_root(nic, NIC_QOS);
		infer_needs_root(nic, NIC_DCQCN);
	}
}

bool mori_run_load(struct mori_run *run, const char *path)
{
	json_t *facts = read_json(path), *nodes;
	long version = mori_fact_int(facts, RUN_VERSION, -1);

	*run = (struct mori_run){ .facts = facts };
	if (!facts)
		return false;
	mori_json_clean(facts);
	nodes = mori_fact(facts, RUN_NODES);
	mori_each(node, nodes)
		migrate_node(node);
	if (!mori_fact_is(facts, RUN_FORMAT, SNAPSHOT_FORMAT))
		mori_complain("%s is not a snapshot; make one with --save", path);
	else if (version > SNAPSHOT_VERSION)
		mori_complain(
			"%s is a snapshot of version %ld, from a newer mori; this one reads up to "
			"version %d",
			path, version, SNAPSHOT_VERSION);
	else if (version < 1 || !nodes_are_whole(nodes) ||
		 (!json_array_size(nodes) && !json_array_size(mori_fact(facts, RUN_PROBLEMS))) ||
		 !json_is_object(mori_json(facts, "settings")) ||
		 !json_is_array(mori_fact(facts, RUN_PROBLEMS)) ||
		 !mori_mesh_from_json(mori_fact(facts, RUN_MESH), json_array_size(nodes),
				      &run->mesh))
		mori_complain("%s is damaged: a part of the snapshot is missing or out of range",
			      path);
	else if (!is_too_large(path, nodes))
		return true;
	mori_run_free(run);
	return false;
}
