#include "cli/model/mesh.h"

const char *const mori_outcome_names[] = {
	"not-run", "arrived", "no-path", "size-limit", "broke", "corrupt", NULL,
};

static char *copy_text(const json_t *facts, const char *key, const char *fallback)
{
	const char *text = mori_json_text(facts, key, fallback);

	return text ? mori_format("%s", text) : NULL;
}

int mori_mesh_add_agent(struct mori_mesh *mesh, int node)
{
	mesh->agents = mori_grow(mesh->agents, mesh->agent_count, sizeof(*mesh->agents));
	mesh->agents[mesh->agent_count] = (struct mori_mesh_agent){ node, mesh->port_count, 0, -1 };
	return mesh->agent_count++;
}

int mori_mesh_add_port(struct mori_mesh *mesh, const json_t *description)
{
	mesh->ports = mori_grow(mesh->ports, mesh->port_count, sizeof(*mesh->ports));
	mesh->ports[mesh->port_count] = (struct mori_port){
		.agent = mesh->agent_count - 1,
		.name = copy_text(description, "name", "?"),
		.address = copy_text(description, "address", ""),
		.subnet = copy_text(description, "subnet", NULL),
		.software = mori_json_true(description, "software"),
		.rate_gbps = mori_json_real(description, "rate_gbps", 0),
		.gpu = json_incref(mori_json(description, "gpu")),
		.incast = json_incref(mori_json(description, "incast")),
		.allowed_gbps = mori_json_real(description, "allowed_gbps", 0),
		.error = copy_text(description, "error", NULL),
		.counters = json_incref(mori_json(description, "counters")),
	};
	mesh->agents[mesh->agent_count - 1].port_count++;
	return mesh->port_count++;
}

int mori_mesh_add_described_agent(struct mori_mesh *mesh, json_t *description, int node)
{
	int agent = mori_mesh_add_agent(mesh, node);

	mesh->agents[agent].untimed = copy_text(description, "untimed", NULL);
	mori_each(port, mori_json(description, "ports"))
		mori_mesh_add_port(mesh, port);
	return agent;
}

int mori_mesh_add_probe(struct mori_mesh *mesh, const struct mori_probe *probe)
{
	int from = mesh->ports[probe->from].agent, to = mesh->ports[probe->to].agent;
	struct mori_pair_test pair_test = { { MIN(from, to), MAX(from, to) }, mesh->probe_count };

	if (!mesh->pair_test_count || memcmp(mesh->pair_tests[mesh->pair_test_count - 1].agents,
					     pair_test.agents, sizeof(pair_test.agents))) {
		mesh->pair_tests =
			mori_grow(mesh->pair_tests, mesh->pair_test_count, sizeof(pair_test));
		for (int i = 0; i < 2; i++)
			pair_test.earlier[i] = mesh->agents[pair_test.agents[i]].last_pair_test;
		mesh->agents[from].last_pair_test = mesh->agents[to].last_pair_test =
			mesh->pair_test_count;
		mesh->pair_tests[mesh->pair_test_count++] = pair_test;
	}
	mesh->pair_tests[mesh->pair_test_count - 1].probe_count++;
	if (from != to && probe->outcome == MORI_ARRIVED)
		mesh->ports[probe->from].reached = mesh->ports[probe->to].reached = true;
	mesh->probes = mori_grow(mesh->probes, mesh->probe_count, sizeof(*mesh->probes));
	mesh->probes[mesh->probe_count] = *probe;
	return mesh->probe_count++;
}

void mori_mesh_free(struct mori_mesh *mesh)
{
	for (int i = 0; i < mesh->port_count; i++) {
		free(mesh->ports[i].name);
		free(mesh->ports[i].address);
		free(mesh->ports[i].subnet);
		free(mesh->ports[i].error);
		json_decref(mesh->ports[i].counters);
		json_decref(mesh->ports[i].gpu);
		json_decref(mesh->ports[i].incast);
	}
	for (int i = 0; i < mesh->probe_count; i++)
		free(mesh->probes[i].detail);
	for (int i = 0; i < mesh->agent_count; i++) {
		free(mesh->agents[i].untimed);
		free(mesh->agents[i].gpus_busy);
	}
	free(mesh->pair_tests);
	free(mesh->agents);
	free(mesh->ports);
	free(mesh->probes);
	*mesh = (struct mori_mesh){ 0 };
}

static void port_to_json(const struct mori_port *port, json_t *facts)
{
	mori_json_set_text(facts, "name", port->name);
	mori_json_set_text(facts, "address", port->address);
	mori_json_set_text(facts, "subnet", port->subnet);
	mori_json_set_bool(facts, "software", port->software);
	json_object_set(facts, "gpu", port->gpu ? port->gpu : json_null());
	json_object_set(facts, "incast", port->incast ? port->incast : json_null());
	mori_json_set_real(facts, "rate_gbps", port->rate_gbps);
	mori_json_set_real(facts, "allowed_gbps", port->allowed_gbps);
	mori_json_set_text(facts, "error", port->error);
	json_object_set(facts, "counters", port->counters ? port->counters : json_null());
}

static void probe_to_json(const struct mori_probe *probe, json_t *facts)
{
	mori_json_set_text(facts, "kind", probe->kind == MORI_LATENCY ? "latency" : "bandwidth");
	mori_json_set_int(facts, "from", probe->from);
	mori_json_set_int(facts, "to", probe->to);
	mori_json_set_text(facts, "outcome", mori_outcome_names[probe->outcome]);
	if (probe->gpu)
		mori_json_set_bool(facts, "gpu", true);
	if (probe->rail)
		mori_json_set_bool(facts, "rail", true);
	if (probe->figure > 0)
		mori_json_set_real(facts, "figure", probe->figure);
	if (probe->largest_size)
		mori_json_set_int(facts, "largest_size", probe->largest_size);
	if (probe->detail)
		mori_json_set_text(facts, "detail", probe->detail);
}

json_t *mori_mesh_to_json(const struct mori_mesh *mesh)
{
	json_t *facts = json_object(), *agents = mori_json_add_array(facts, "sides");
	json_t *probes = mori_json_add_array(facts, "probes");

	mori_json_set_text(facts, "transport", mesh->tcp ? "tcp" : "verbs");
	mori_json_set_text(facts, "engine", mesh->perftest ? "perftest" : "native");
	for (int s = 0; s < mesh->agent_count; s++) {
		json_t *agent = mori_json_append_object(agents), *ports;

		mori_json_set_int(agent, "node", mesh->agents[s].node);
		mori_json_set_text(agent, "untimed", mesh->agents[s].untimed);
		ports = mori_json_add_array(agent, "ports");
		for (int i = 0; i < mesh->agents[s].port_count; i++)
			port_to_json(&mesh->ports[mesh->agents[s].first_port + i],
				     mori_json_append_object(ports));
	}
	for (int i = 0; i < mesh->probe_count; i++)
		probe_to_json(&mesh->probes[i], mori_json_append_object(probes));
	return facts;
}

static bool add_probe_from_json(struct mori_mesh *mesh, const json_t *facts)
{
	long from = mori_json_int(facts, "from", -1), to = mori_json_int(facts, "to", -1);
	struct mori_probe probe = { (int)from, (int)to };

	while (mori_outcome_names[probe.outcome] &&
	       !mori_json_is(facts, "outcome", mori_outcome_names[probe.outcome]))
		probe.outcome++;
	if (!mori_outcome_names[probe.outcome] || MIN(from, to) < 0 ||
	    MAX(from, to) >= mesh->port_count)
		return false;
	probe.kind = mori_json_is(facts, "kind", "latency") ? MORI_LATENCY : MORI_BANDWIDTH;
	probe.gpu = mori_json_true(facts, "gpu");
	probe.rail = mori_json_true(facts, "rail");
	probe.figure = mori_json_real(facts, "figure", 0);
	probe.largest_size = (int)mori_json_int(facts, "largest_size", 0);
	probe.detail = copy_text(facts, "detail", NULL);
	mori_mesh_add_probe(mesh, &probe);
	return true;
}

bool mori_mesh_from_json(const json_t *facts, int node_count, struct mori_mesh *mesh)
{
	*mesh = (struct mori_mesh){ .tcp = mori_json_is(facts, "transport", "tcp"),
				    .perftest = mori_json_is(facts, "engine", "perftest") };
	mori_each(agent, mori_json(facts, "sides")) {
		long node = mori_json_int(agent, "node", -1);

		if (node < 0 || node >= node_count ||
		    json_array_size(mori_json(agent, "ports")) > MORI_MAX_PORTS)
			return false;
		mori_mesh_add_described_agent(mesh, agent, (int)node);
	}
	mori_each(probe, mori_json(facts, "probes"))
		if (!add_probe_from_json(mesh, probe))
			return false;
	return true;
}

struct mori_grid mori_mesh_grid(const struct mori_mesh *mesh,
				const struct mori_pair_test *pair_test, bool back, bool gpu)
{
	const struct mori_mesh_agent *from = &mesh->agents[pair_test->agents[back]];
	const struct mori_mesh_agent *to = &mesh->agents[pair_test->agents[!back]];
	struct mori_grid grid = { from->port_count, to->port_count, from->first_port,
				  to->first_port };

	grid.cells = mori_alloc((size_t)grid.rows * grid.columns, sizeof(struct mori_probe *));
	for (int i = 0; i < pair_test->probe_count; i++) {
		struct mori_probe *probe = &mesh->probes[pair_test->first_probe + i];

		if (probe->kind == MORI_BANDWIDTH && probe->gpu == gpu &&
		    mesh->ports[probe->from].agent == pair_test->agents[back])
			grid.cells[(probe->from - grid.first_row) * grid.columns + probe->to -
				   grid.first_column] = probe;
	}
	return grid;
}

const struct mori_pair_test *mori_mesh_find_pair_test(const struct mori_mesh *mesh, int a, int b)
{
	for (int i = a < mesh->agent_count ? mesh->agents[a].last_pair_test : -1; i >= 0;) {
		const struct mori_pair_test *pair_test = &mesh->pair_tests[i];

		if (pair_test->agents[0] == MIN(a, b) && pair_test->agents[1] == MAX(a, b))
			return pair_test;
		i = pair_test->earlier[pair_test->agents[1] == a];
	}
	return NULL;
}

const struct mori_probe *mori_mesh_twin(const struct mori_mesh *mesh,
					const struct mori_probe *probe)
{
	const struct mori_pair_test *pair_test = mori_mesh_find_pair_test(
		mesh, mesh->ports[probe->from].agent, mesh->ports[probe->to].agent);

	for (int i = 0; i < pair_test->probe_count; i++) {
		const struct mori_probe *twin = &mesh->probes[pair_test->first_probe + i];

		if (twin->kind == MORI_BANDWIDTH && twin->gpu != probe->gpu &&
		    twin->from == probe->from && twin->to == probe->to)
			return twin;
	}
	return NULL;
}

enum mori_outcome mori_pair_outcome(const struct mori_probe *out, const struct mori_probe *back)
{
	enum mori_outcome a = out ? out->outcome : MORI_NOT_RUN;
	enum mori_outcome b = back ? back->outcome : MORI_NOT_RUN;

	if (a == MORI_CORRUPT || b == MORI_CORRUPT)
		return MORI_CORRUPT;
	if (a == MORI_NO_PATH || b == MORI_NO_PATH)
		return MORI_NO_PATH;
	/* One good direction is not a good pair. */
	if (MAX(a, b) == MORI_ARRIVED)
		return MIN(a, b);
	return a == MORI_SIZE_LIMIT || b == MORI_SIZE_LIMIT ? MORI_SIZE_LIMIT : MORI_BROKE;
}
