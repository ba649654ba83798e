/* The probes' figures as tables. Columns are numbered, so that long names do not widen them. */
#include "cli/report/report.h"

#define CELL_WIDTH 6

static const struct mark {
	const char *text, *meaning;
	enum mori_severity status;
} marks[] = {
	[MORI_NOT_RUN] = { "?", "not probed", MORI_UNKNOWN },
	[MORI_ARRIVED] = { "ok", NULL, MORI_PASS },
	[MORI_NO_PATH] = { "x", "no path", MORI_FAIL },
	[MORI_SIZE_LIMIT] = { "mtu", "only small packets arrive", MORI_FAIL },
	[MORI_BROKE] = { "err", "failed under load", MORI_FAIL },
	[MORI_CORRUPT] = { "bad", "wrong bytes arrived", MORI_FAIL },
};

static int decimals_for(double figure)
{
	return figure >= 100 ? 0 : figure >= 10 ? 1 : figure >= 0.1 ? 2 : 3;
}

static void print_cell(struct mori_page *page, enum mori_outcome outcome, double figure, int width)
{
	if (outcome == MORI_ARRIVED && figure > 0)
		fprintf(page->out, "%*.*f", width, decimals_for(figure), figure);
	else
		mori_page_paint(page, marks[outcome].status, width, marks[outcome].text);
}

static int longest_name(const struct mori_mesh *mesh, int agent)
{
	size_t longest = 0;

	for (int i = 0; i < mesh->agents[agent].port_count; i++)
		longest =
			MAX(longest, strlen(mesh->ports[mesh->agents[agent].first_port + i].name));
	return longest;
}

static void print_key(struct mori_page *page, const struct mori_run *run, int agent,
		      unsigned int seen)
{
	const struct mori_mesh_agent *columns = &run->mesh.agents[agent];
	MORI_AUTO_TEXT struct mori_text text = { 0 };

	for (int i = 0; agent && i < columns->port_count; i++)
		mori_text_item(&text, ", ", "%d %s", i,
			       run->mesh.ports[columns->first_port + i].name);
	if (text.length)
		mori_page_wrap(page, fprintf(page->out, "  columns: "), "%s", text.data);
	mori_text_free(&text);
	for (size_t i = 0; i < ARRAY_SIZE(marks); i++)
		if (seen >> i & 1 && marks[i].meaning)
			mori_text_item(&text, ", ", "%s = %s", marks[i].text, marks[i].meaning);
	if (text.length)
		mori_page_wrap(page, fprintf(page->out, "  "), "%s", text.data);
}

void mori_print_matrix(struct mori_page *page, const struct mori_run *run, int agent)
{
	const struct mori_mesh *mesh = &run->mesh;
	const struct mori_pair_test *pair_test = mori_mesh_find_pair_test(mesh, 0, agent);
	int width = longest_name(mesh, 0);
	struct mori_grid out, back;
	unsigned int seen = 0;

	if (!pair_test)
		return;
	out = mori_mesh_grid(mesh, pair_test, false, false);
	back = mori_mesh_grid(mesh, pair_test, true, false);
	if (agent)
		fprintf(page->out, "  Paths between %s (rows) and %s (columns), both ways\n",
			mori_port_node(run, out.first_row), mori_port_node(run, out.first_column));
	else
		fprintf(page->out, "  %s from each row's NIC to each column's\n",
			mesh->agents[0].untimed ? "Paths" : "Gb/s");
	fprintf(page->out, "%*s", width + 5, "");
	for (int column = 0; column < out.columns; column++)
		fprintf(page->out, "%*d", CELL_WIDTH, column);
	for (int row = 0; row < out.rows; row++) {
		fprintf(page->out, "\n%4d %-*s", row, width, mesh->ports[out.first_row + row].name);
		for (int column = 0; column < out.columns; column++) {
			const struct mori_probe *probe = mori_grid_at(&out, row, column);
			enum mori_outcome outcome = mori_pair_outcome(
				probe, agent ? mori_grid_at(&back, column, row) : probe);

			if (!agent && row == column) {
				fprintf(page->out, "%*s", CELL_WIDTH, "-");
				continue;
			}
			print_cell(page, outcome, !agent && probe ? probe->figure : 0, CELL_WIDTH);
			seen |= 1u << outcome;
		}
	}
	fputc('\n', page->out);
	print_key(page, run, agent, seen);
	free(out.cells);
	free(back.cells);
}

static void print_rails(struct mori_page *page, const struct mori_run *run,
			const struct mori_pair_test *pair_test, enum mori_probe_kind kind, bool gpu)
{
	const struct mori_mesh *mesh = &run->mesh;
	struct mori_grid back = mori_mesh_grid(mesh, pair_test, true, gpu);
	bool titled = false;

	for (int i = 0; i < pair_test->probe_count; i++) {
		const struct mori_probe *probe = &mesh->probes[pair_test->first_probe + i],
					*reverse;
		const struct mori_port *from = &mesh->ports[probe->from],
				       *to = &mesh->ports[probe->to];

		if (!probe->rail || probe->kind != kind || probe->gpu != gpu || from->agent)
			continue;
		if (!titled)
			fprintf(page->out, "  Rails to %s%s: %s\n", mori_port_node(run, probe->to),
				gpu ? " from GPU memory" : "",
				kind == MORI_LATENCY ? "median half round trip, us"
						     : "Gb/s out and back, each alone");
		titled = true;
		fprintf(page->out, "     %-*s <-> %-*s", longest_name(mesh, 0), from->name,
			longest_name(mesh, to->agent), to->name);
		print_cell(page, probe->outcome, probe->figure, CELL_WIDTH + 2);
		reverse = mori_grid_at(&back, probe->to - back.first_row,
				       probe->from - back.first_column);
		if (kind == MORI_BANDWIDTH && reverse)
			print_cell(page, reverse->outcome, reverse->figure, CELL_WIDTH + 2);
		fputc('\n', page->out);
	}
	free(back.cells);
}

void mori_print_rails(struct mori_page *page, const struct mori_run *run, int agent,
		      enum mori_probe_kind kind)
{
	const struct mori_pair_test *pair_test = mori_mesh_find_pair_test(&run->mesh, 0, agent);

	if (!pair_test || run->mesh.agents[0].untimed || run->mesh.agents[agent].untimed)
		return;
	print_rails(page, run, pair_test, kind, false);
	print_rails(page, run, pair_test, kind, true);
}
