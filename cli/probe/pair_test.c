/* One pair test: reachability of all NIC pairs, then each rail alone, then slow rails again. */
#include "cli/analysis/speed.h"
#include "cli/probe/survey.h"
#include "cli/util/progress.h"

/* At 400 Gb/s these move 0.5 and 2.5 GB, and keep 8 x 8 NICs to about two seconds of traffic. */
#define LOCAL_SECONDS 0.01
#define RAIL_SECONDS 0.05
#define SOFTWARE_RAIL_SECONDS 0.25
#define LATENCY_SECONDS 0.05
/* Noise only slows a probe, so a slow probe is timed again and the best figure counts. */
#define RETIMINGS 2

enum layer {
	HOST,
	GPU,
	LATENCY,
	LAYER_COUNT
};

struct table {
	struct mori_session session;
	int rows, columns, size;
	struct mori_pair *layers[LAYER_COUNT]; /* each by row and column */
	struct mori_thresholds yardstick;
};

void mori_probe_settle(struct mori_probe *probe, enum mori_outcome outcome, const char *detail)
{
	probe->outcome = outcome;
	free(probe->detail);
	probe->detail = detail ? mori_format("%s", detail) : NULL;
	if (outcome != MORI_ARRIVED)
		probe->figure = 0;
}

void mori_probe_offer_figure(struct mori_probe *probe, double figure)
{
	bool better = probe->kind == MORI_LATENCY ? figure < probe->figure : figure > probe->figure;

	if (probe->outcome > MORI_ARRIVED || figure <= 0)
		return;
	probe->outcome = MORI_ARRIVED;
	if (better || probe->figure <= 0)
		probe->figure = figure;
}

void mori_counts_add(json_t *totals, json_t *counts)
{
	const char *name;
	json_t *value;

	json_object_foreach(counts, name, value)
		mori_json_set_real(totals, name,
				   mori_json_real(totals, name, 0) + json_number_value(value));
}

static void add_counts(struct mori_port *port, json_t *risen)
{
	if (!port->counters && json_is_object(risen))
		port->counters = json_object();
	mori_counts_add(port->counters, risen);
}

/* Trying paths that are not there moves the error counters too, so only timed probes count. */
void mori_session_count(struct mori_session *session, bool after)
{
	for (int s = session->agents[0] == session->agents[1]; s < 2 && !session->mesh->tcp; s++) {
		const struct mori_mesh_agent *agent = &session->mesh->agents[session->agents[s]];
		MORI_AUTO_JSON json_t *reply =
			mori_peer_call(session->members[s]->peer, "count", NULL);

		for (int i = 0; after && !mori_session_is_lost(session) && i < agent->port_count;
		     i++)
			add_counts(&session->mesh->ports[agent->first_port + i],
				   json_array_get(mori_json(reply, "ports"), i));
	}
}

static bool is_local(const struct table *table)
{
	return table->session.agents[0] == table->session.agents[1];
}

static bool arrived(const struct mori_pair *pair)
{
	return mori_pair_outcome(&pair->out, &pair->back) == MORI_ARRIVED;
}

static bool is_usable(const struct table *table, const struct mori_pair *pair)
{
	const struct mori_port *from = &table->session.mesh->ports[pair->out.from];
	const struct mori_port *to = &table->session.mesh->ports[pair->out.to];

	return !from->error && !to->error && !mori_session_is_lost(&table->session) &&
	       (!is_local(table) || pair->out.from < pair->out.to) &&
	       (!pair->out.gpu || (mori_json(from->gpu, "method") && mori_json(to->gpu, "method")));
}

static void show(const struct table *table, const char *what, const struct mori_pair *pair)
{
	const struct mori_mesh *mesh = table->session.mesh;

	if (!mori_mesh_is_fleet(mesh))
		mori_progress("%s: %s%s%s%s%s",
			      is_local(table) ? "This node" : table->session.members[1]->peer->name,
			      what, pair ? ", " : "", pair ? mesh->ports[pair->out.from].name : "",
			      pair ? " <-> " : "", pair ? mesh->ports[pair->out.to].name : "");
}

/* The first packets can be lost to ARP or a port that is waking, so a failure is retried. */
static void try_paths(struct table *table, enum layer layer)
{
	MORI_AUTO_FREE struct mori_pair **batch =
		mori_alloc(table->size, sizeof(struct mori_pair *));

	show(table, layer == GPU ? "paths between GPUs" : "paths", NULL);
	for (int attempt = 0; attempt < 2; attempt++) {
		int count = 0;

		for (int i = 0; i < table->size; i++) {
			struct mori_pair *pair = &table->layers[layer][i];
			enum mori_outcome outcome = mori_pair_outcome(&pair->out, &pair->back);

			if (is_usable(table, pair) &&
			    (layer == HOST || arrived(&table->layers[HOST][i])) &&
			    (!attempt || outcome == MORI_NO_PATH || outcome == MORI_SIZE_LIMIT))
				batch[count++] = pair;
		}
		if (count)
			table->session.survey->engine->reach(&table->session, batch, count);
	}
}

static bool can_time(const struct table *table, enum layer layer, int index)
{
	return is_usable(table, &table->layers[layer][index]) &&
	       table->layers[layer][index].out.outcome <= MORI_ARRIVED &&
	       arrived(&table->layers[layer == LATENCY ? HOST : layer][index]);
}

static void time_pair(struct table *table, enum layer layer, int index)
{
	static const char *const titles[] = { "bandwidth", "bandwidth between GPUs", "latency" };
	struct mori_pair *pair = &table->layers[layer][index];
	double seconds = table->session.mesh->ports[pair->out.from].software ? SOFTWARE_RAIL_SECONDS
									     : RAIL_SECONDS;

	if (!can_time(table, layer, index))
		return;
	show(table, titles[layer], pair);
	table->session.survey->engine->time(&table->session, pair,
					    layer == LATENCY  ? LATENCY_SECONDS
					    : is_local(table) ? LOCAL_SECONDS
							      : seconds);
}

static double badness(const struct table *table, const struct mori_pair *pair)
{
	return MAX(mori_speed_badness(&table->yardstick, table->session.mesh, &pair->out),
		   mori_speed_badness(&table->yardstick, table->session.mesh, &pair->back));
}

static void time_again_if_slow(struct table *table, enum layer layer, int index)
{
	for (int i = 0; i < RETIMINGS && badness(table, &table->layers[layer][index]) > 0; i++)
		time_pair(table, layer, index);
}

/* Timing each NIC of a bad rail with the far NIC of a good rail tells which NIC is at fault. */
static void cross_with_good_rail(struct table *table, enum layer layer, int bad)
{
	int row = bad / table->columns, column = bad % table->columns;

	for (int good = 0; good < table->size; good++) {
		const struct mori_pair *pair = &table->layers[layer][good];
		int crossed[] = { row * table->columns + good % table->columns,
				  good - good % table->columns + column };

		if (!pair->out.rail || badness(table, pair) != 0 || crossed[0] == bad ||
		    crossed[1] == bad || !can_time(table, layer, crossed[0]) ||
		    !can_time(table, layer, crossed[1]))
			continue;
		for (int i = 0; i < 2; i++) {
			time_pair(table, layer, crossed[i]);
			time_again_if_slow(table, layer, crossed[i]);
		}
		return;
	}
}

static void time_layer(struct table *table, enum layer layer)
{
	struct mori_pair *pairs = table->layers[layer];
	const struct mori_mesh *mesh = table->session.mesh;

	table->yardstick.fleet_share = 0;
	for (int i = 0; i < table->size; i++) {
		pairs[i].out.rail = pairs[i].back.rail = table->layers[HOST][i].out.rail;
		if (is_local(table) || pairs[i].out.rail)
			time_pair(table, layer, i);
		/* The fleet's median is not known yet, so use this pair test's best. */
		if (mori_mesh_is_fleet(mesh) && !is_local(table))
			table->yardstick.fleet_share = MAX(table->yardstick.fleet_share,
							   mori_speed_share(mesh, &pairs[i].out));
	}
	for (int i = 0; i < table->size; i++)
		time_again_if_slow(table, layer, i);
	for (int i = 0; i < table->size; i++)
		if (pairs[i].out.rail && badness(table, &pairs[i]) > 0)
			cross_with_good_rail(table, layer, i);
}

static void time_counted(struct table *table, enum layer first, enum layer second)
{
	struct mori_session *session = &table->session;

	if (session->mesh->agents[session->agents[0]].untimed ||
	    session->mesh->agents[session->agents[1]].untimed)
		return;
	if (session->survey->engine->count)
		session->survey->engine->count(session, false);
	time_layer(table, first);
	if (second != first)
		time_layer(table, second);
	if (session->survey->engine->count)
		session->survey->engine->count(session, true);
}

static void lay_out(struct table *table)
{
	const struct mori_mesh_agent *rows = &table->session.mesh->agents[table->session.agents[0]];
	const struct mori_mesh_agent *columns =
		&table->session.mesh->agents[table->session.agents[1]];

	table->rows = rows->port_count;
	table->columns = columns->port_count;
	table->size = table->rows * table->columns;
	for (enum layer layer = HOST; layer < LAYER_COUNT; layer++) {
		enum mori_probe_kind kind = layer == LATENCY ? MORI_LATENCY : MORI_BANDWIDTH;

		table->layers[layer] = mori_alloc(table->size, sizeof(struct mori_pair));
		for (int i = 0; i < table->size; i++) {
			int from = rows->first_port + i / table->columns;
			int to = columns->first_port + i % table->columns;

			table->layers[layer][i] = (struct mori_pair){
				{ from, to, kind, .gpu = layer == GPU },
				{ to, from, kind, .gpu = layer == GPU },
			};
		}
	}
}

static void add_to_mesh(struct table *table)
{
	pthread_mutex_lock(&table->session.survey->lock);
	for (enum layer layer = HOST; layer < LAYER_COUNT; layer++) {
		for (int i = 0; i < 2 * table->size; i++) {
			struct mori_pair *pair = &table->layers[layer][i / 2];
			struct mori_probe *probe = i % 2 ? &pair->back : &pair->out;

			if (probe->outcome != MORI_NOT_RUN)
				mori_mesh_add_probe(table->session.mesh, probe);
		}
		free(table->layers[layer]);
	}
	pthread_mutex_unlock(&table->session.survey->lock);
}

void mori_session_run(struct mori_survey *survey, int a, int b)
{
	int first = MIN(a, b), second = MAX(a, b);
	struct table table = { { survey,
				 &survey->run->mesh,
				 { first, second },
				 { &survey->members[first], &survey->members[second] } },
			       .yardstick = mori_thresholds_of(survey->run) };
	bool has_gpus = false;

	lay_out(&table);
	try_paths(&table, HOST);
	if (!is_local(&table))
		mori_rails_choose(table.session.mesh, table.layers[HOST], table.rows,
				  table.columns);
	time_counted(&table, HOST, is_local(&table) ? HOST : LATENCY);
	for (int i = 0; i < table.size && !is_local(&table); i++)
		has_gpus |= is_usable(&table, &table.layers[GPU][i]);
	if (has_gpus) {
		try_paths(&table, GPU);
		time_counted(&table, GPU, GPU);
	}
	add_to_mesh(&table);
}
