/* Whether the nodes of a run are alike, and how much of the fabric between them was seen. */
#include "cli/rules/devices.h"
#include "cli/rules/expectations.h"
#include "cli/rules/gpu_traits.h"

struct trait {
	const char *words;
	enum mori_fact fact;
	enum mori_severity status;
};

struct traits {
	const char *words;
	unsigned int of_gpus; /* the bits of enum mori_gpu_trait_kind */
	struct trait list[8]; /* ends with an empty row */
};

static const struct traits hardware = {
	"their numbers of fabric NICs and GPUs",
	MORI_GPU_CAPACITY,
	{ { "the number of fabric NICs", NODE_NICS, MORI_WARN },
	  { "the number of GPUs", NODE_GPUS, MORI_WARN } },
};

static const struct traits software = {
	"their versions of the kernel and libraries",
	MORI_GPU_VERSIONS,
	{ { "rdma-core", VERBS_VERSION, MORI_WARN },
	  { "ROCm", SOFTWARE_ROCM, MORI_WARN },
	  { "amdgpu", SOFTWARE_AMDGPU, MORI_WARN },
	  { "the kernel", HOST_KERNEL, MORI_WARN },
	  { "the system", HOST_SYSTEM, MORI_INFO },
	  { "mori", NODE_MORI, MORI_INFO } },
};

static const struct traits settings = {
	"their kernel settings",
	MORI_GPU_PARTITIONS | MORI_GPU_POWER,
	{ { "the kernel's command line", SOFTWARE_BOOT_OPTIONS, MORI_WARN },
	  { "kernel.numa_balancing", SOFTWARE_NUMA_BALANCING, MORI_WARN } },
};

static json_t *all_nodes(const struct mori_case *c)
{
	json_t *nodes = mori_fact(c->run->facts, RUN_NODES);

	return json_array_size(nodes) > 1 ? nodes : NULL;
}

/* Returns new text, or NULL if the node does not have the fact. */
static char *value_of(json_t *node, enum mori_fact fact)
{
	json_t *value = mori_fact(node, fact);
	long count = 0;

	if (json_is_string(value))
		return mori_format("%s",
				   *json_string_value(value) ? json_string_value(value) : "none");
	if (json_is_integer(value))
		return mori_format("%ld", mori_json_int(value, "", 0));
	if (!json_is_array(value))
		return NULL;
	mori_each(item, value)
		count += !mori_fact_false(item, NIC_FABRIC);
	return mori_format("%ld", count);
}

/* The key with the highest count; the earlier one on a tie. */
static const char *commonest(json_t *counts)
{
	const char *value, *majority = "";
	json_int_t most = 0;
	json_t *count;

	json_object_foreach(counts, value, count) {
		if (json_integer_value(count) > most) {
			most = json_integer_value(count);
			majority = value;
		}
	}
	return majority;
}

/* Returns how many nodes have each value. */
static json_t *count_values(json_t *nodes, enum mori_fact fact)
{
	json_t *counts = json_object();

	mori_each(node, nodes) {
		MORI_AUTO_FREE char *text = value_of(node, fact);

		if (text)
			mori_json_set_int(counts, text,
					  json_integer_value(json_object_get(counts, text)) + 1);
	}
	return counts;
}

/* Returns whether the trait could be compared. */
static bool name_odd_ones(struct mori_case *c, const struct trait *trait)
{
	MORI_AUTO_JSON json_t *counts = count_values(all_nodes(c), trait->fact);
	const char *majority = commonest(counts);
	long others = json_integer_value(json_object_get(counts, majority));
	bool compared = others > 1 || json_object_size(counts) > 1;

	mori_each(node, all_nodes(c)) {
		MORI_AUTO_FREE char *value = value_of(node, trait->fact);

		if (value && strcmp(value, majority)) {
			mori_case_at_nic(c, node, NULL);
			mori_find(c, trait->status, "%s is %s where %ld other node%s %s",
				  trait->words, value, others, others == 1 ? " has" : "s have",
				  majority);
		}
	}
	return compared;
}

/* Counts in @tally, by group and value, the GPUs of the case's node. */
static void tally_gpus(const struct mori_case *c, const struct mori_gpu_trait *trait, json_t *tally)
{
	struct mori_gpu_value value;

	mori_each_amd_gpu(gpu, c) {
		json_t *counts, *count;

		if (!mori_gpu_trait_value(trait, gpu, &value))
			continue;
		if (!json_object_get(tally, value.group))
			json_object_set_new_nocheck(tally, value.group, json_object());
		counts = json_object_get(tally, value.group);
		count = json_object_get(counts, value.text);
		if (count)
			json_integer_set(count, json_integer_value(count) + 1);
		else
			json_object_set_new_nocheck(counts, value.text, json_integer(1));
	}
}

/*
 * Returns a new object with each group's commonest value and its count. If no GPU differs it
 * returns NULL, and adds the trait to @agreed, provided that it was read.
 */
static json_t *find_usual(struct mori_case *c, const struct mori_gpu_trait *trait,
			  struct mori_text *agreed)
{
	MORI_AUTO_JSON json_t *tally = json_object(), *usual = json_object();
	const char *group;
	bool differ = false;
	json_t *counts;

	mori_each(node, all_nodes(c)) {
		mori_case_at_nic(c, node, NULL);
		tally_gpus(c, trait, tally);
	}
	json_object_foreach(tally, group, counts) {
		const char *value = commonest(counts);

		differ |= json_object_size(counts) > 1;
		json_object_set_new_nocheck(usual, group,
					    json_pack("{sosO}", "value", json_string_nocheck(value),
						      "count", json_object_get(counts, value)));
	}
	if (!differ && json_object_size(tally))
		mori_text_item(agreed, ", ", "%s", trait->words);
	return differ ? json_incref(usual) : NULL;
}

static bool all_gpus_have(const struct mori_case *c, const struct mori_gpu_trait *trait,
			  const struct mori_gpu_value *like)
{
	struct mori_gpu_value value;

	mori_each_amd_gpu(gpu, c)
		if (!mori_gpu_trait_value(trait, gpu, &value) || strcmp(value.text, like->text))
			return false;
	return true;
}

static void name_odd_gpus(struct mori_case *c, const struct mori_gpu_trait *trait,
			  const json_t *usual)
{
	struct mori_gpu_value value;

	mori_each_amd_gpu(gpu, c) {
		const json_t *wanted = mori_gpu_trait_value(trait, gpu, &value)
					       ? json_object_get(usual, value.group)
					       : NULL;
		long others = mori_json_int(wanted, "count", 0);
		bool whole_node;

		if (!wanted || mori_json_is(wanted, "value", value.text))
			continue;
		whole_node = all_gpus_have(c, trait, &value);
		mori_case_at_gpu(c, whole_node ? NULL : gpu);
		mori_warn(c, "its %s%s is %s where %ld other GPU%s %s", whole_node ? "GPUs' " : "",
			  trait->words, value.text, others, others == 1 ? " has" : "s have",
			  mori_json_text(wanted, "value", "?"));
		if (whole_node)
			return;
	}
}

/* Only GPUs of one model are compared. */
static void gpus_agree(struct mori_case *c, unsigned int kinds, struct mori_text *agreed)
{
	MORI_AUTO_JSON json_t *usual = json_object();
	const struct mori_gpu_trait *trait;

	for (trait = mori_gpu_traits; trait->fact; trait++)
		if (trait->kind & kinds && !mori_profile_expects(c->run, trait->fact))
			json_object_set_new(usual, trait->words, find_usual(c, trait, agreed));
	mori_each(node, json_object_size(usual) ? all_nodes(c) : NULL) {
		mori_case_at_nic(c, node, NULL);
		mori_case_next(c);
		for (trait = mori_gpu_traits; trait->fact; trait++)
			if (json_object_get(usual, trait->words))
				name_odd_gpus(c, trait, json_object_get(usual, trait->words));
	}
}

static void nodes_agree(struct mori_case *c)
{
	const struct traits *traits = c->rule->data;
	MORI_AUTO_TEXT struct mori_text agreed = { 0 };
	int before = c->findings->count;
	bool compared = false, in_part = false;

	for (const struct trait *trait = traits->list; trait->fact; trait++) {
		if (mori_profile_expects(c->run, trait->fact))
			in_part = true;
		else
			compared |= name_odd_ones(c, trait);
	}
	gpus_agree(c, traits->of_gpus, &agreed);
	if (!compared || c->findings->count > before)
		return;
	mori_case_at_nic(c, mori_run_node(c->run, 0), NULL);
	c->everywhere = true;
	mori_pass(c, "the nodes agree in %s%s%s%s", traits->words,
		  in_part ? MORI_BUT_FOR_EXPECTED : "",
		  agreed.length ? ", and GPUs of one model in their " : "", mori_text_get(&agreed));
}

static void surroundings_agree(struct mori_case *c)
{
	json_t *inside = NULL;

	mori_each(node, all_nodes(c))
		inside = mori_fact_text(node, HOST_CONTAINER, NULL) ? node : inside;
	mori_each(node, inside ? all_nodes(c) : NULL) {
		if (mori_fact_text(node, HOST_CONTAINER, NULL))
			continue;
		mori_case_at_nic(c, node, NULL);
		mori_case_next(c);
		mori_warn(
			c,
			"this is the host, while %s is a container; a container here has other libraries, devices and limits",
			mori_fact_text(inside, NODE_NAME, "?"));
	}
}

/* Returns the node before this one that has the same text in @fact, or NULL. */
static json_t *find_twin(json_t *seen, json_t *node, enum mori_fact fact)
{
	const char *text = mori_fact_text(node, fact, NULL);
	json_t *twin = text ? json_object_get(seen, text) : NULL;

	if (text && !twin)
		json_object_set(seen, text, node);
	return twin;
}

static void nodes_are_distinct(struct mori_case *c)
{
	MORI_AUTO_JSON json_t *ids = json_object(), *hostnames = json_object();

	if (c->run->mesh.agent_count == 2 && !all_nodes(c))
		mori_info(c, "the peer is this same node, so no other machine was reached");
	mori_each(node, all_nodes(c)) {
		json_t *same_machine = find_twin(ids, node, NODE_ID);
		json_t *same_name = find_twin(hostnames, node, NODE_HOSTNAME);

		mori_case_at_nic(c, node, NULL);
		mori_case_next(c);
		if (same_machine)
			mori_info(c, "this is the same machine as %s",
				  mori_fact_text(same_machine, NODE_NAME, "?"));
		else if (same_name)
			mori_warn(c, "its host name is %s, as is another machine's",
				  mori_fact_text(node, NODE_HOSTNAME, "?"));
	}
}

static void state_coverage(struct mori_case *c)
{
	const struct mori_mesh *mesh = &c->run->mesh;
	long met = 0, pairs = (long)mesh->agent_count * (mesh->agent_count - 1) / 2;

	if (!mori_mesh_is_fleet(mesh))
		return;
	for (int i = 0; i < mesh->pair_test_count; i++)
		met += !mori_pair_test_is_local(&mesh->pair_tests[i]);
	mori_info(c, "%ld of the %ld pairs among %d nodes were probed%s", met, pairs,
		  mesh->agent_count, met < pairs ? "; --full probes every pair" : "");
}

const struct mori_rule mori_fleet_rules[] = {
	{ "fleet.container", MORI_PER_RUN, surroundings_agree,
	  "a host can pass while the container that runs the job on it fails",
	  "check the peer from inside its container: --remote-exec 'docker exec -i NAME'" },
	{ "fleet.identity", MORI_PER_RUN, nodes_are_distinct,
	  "libraries take ranks with one host name to be on one machine, and hang",
	  "give each node its own host name (docker run --hostname NAME)" },
	{ "fleet.hardware", MORI_PER_RUN, nodes_agree,
	  "a node with fewer NICs or GPUs than the others, or a smaller GPU, has probably lost a part",
	  "run 'mori diagnose' on that node", "nic,gpu", .data = &hardware },
	{ "fleet.software", MORI_PER_RUN, nodes_agree,
	  "nodes that differ fail in ways that the others do not show",
	  "install the same versions on every node", "gpu.firmware", .data = &software },
	{ "fleet.settings", MORI_PER_RUN, nodes_agree,
	  "a node that is set up differently runs at another speed, and the job waits for it",
	  "give every node the same settings", "host,pcie,gpu.partitions,gpu.power",
	  .data = &settings },
	{ "fleet.coverage", MORI_PER_RUN, state_coverage,
	  "a fault between two nodes that did not meet is not seen" },
	{ 0 },
};
