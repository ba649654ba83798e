#include "cli/report/rails.h"

struct mori_port_figures *mori_port_figures(const struct mori_mesh *mesh)
{
	struct mori_port_figures *figures = mori_alloc(mesh->port_count, sizeof(*figures));
	/* By memory, and by sending or receiving. */
	MORI_AUTO_FREE double(*best)[2][2] = mori_alloc(mesh->port_count, sizeof(*best));

	for (int i = 0; i < 2 * mesh->probe_count; i++) {
		const struct mori_probe *probe = &mesh->probes[i / 2];
		int end = i % 2, port = end ? probe->to : probe->from;

		if (mori_probe_is_local(mesh, probe) || probe->outcome != MORI_ARRIVED)
			continue;
		if (probe->kind == MORI_BANDWIDTH)
			best[port][probe->gpu][end] =
				MAX(best[port][probe->gpu][end], probe->figure);
		else if (probe->figure > 0 &&
			 (figures[port].usec <= 0 || probe->figure < figures[port].usec))
			figures[port].usec = probe->figure;
	}
	for (int port = 0; port < mesh->port_count; port++) {
		figures[port].gbps = MIN(best[port][0][0], best[port][0][1]);
		figures[port].gpu_gbps = MIN(best[port][1][0], best[port][1][1]);
	}
	return figures;
}

struct mori_rail_summary mori_rail_summary(const struct mori_mesh *mesh,
					   const struct mori_port_figures *figures, int position)
{
	MORI_AUTO_FREE double *gbps = mori_alloc(mesh->agent_count, sizeof(*gbps));
	MORI_AUTO_FREE double *usec = mori_alloc(mesh->agent_count, sizeof(*usec));
	struct mori_rail_summary rail = { .slowest = -1 };
	int pinged = 0;

	for (const struct mori_mesh_agent *agent = mesh->agents;
	     agent < mesh->agents + mesh->agent_count; agent++) {
		int port = agent->first_port + position;

		if (position >= agent->port_count)
			continue;
		rail.name = rail.name ? rail.name : mesh->ports[port].name;
		if (figures[port].usec > 0)
			usec[pinged++] = figures[port].usec;
		if (figures[port].gbps <= 0)
			continue;
		gbps[rail.timed++] = figures[port].gbps;
		if (rail.slowest < 0 || figures[port].gbps < figures[rail.slowest].gbps)
			rail.slowest = port;
	}
	rail.median_gbps = rail.timed ? mori_median(gbps, rail.timed) : 0;
	rail.median_usec = pinged ? mori_median(usec, pinged) : 0;
	return rail;
}

void mori_print_fleet_rails(struct mori_page *page, const struct mori_report *report)
{
	const struct mori_mesh *mesh = &report->run->mesh;
	MORI_AUTO_FREE struct mori_port_figures *figures = mori_port_figures(mesh);
	struct mori_rail_summary rail;

	fprintf(page->out, "  %4s %-14s %6s %12s %10s %13s\n", "rail", "", "timed", "median Gb/s",
		"median us", "slowest Gb/s");
	for (int position = 0; (rail = mori_rail_summary(mesh, figures, position)).name;
	     position++) {
		char usec[16] = "-";

		fprintf(page->out, "  %4d %-14s %6d", position, rail.name, rail.timed);
		if (rail.median_usec > 0)
			snprintf(usec, sizeof(usec), "%.4g", rail.median_usec);
		if (rail.timed)
			fprintf(page->out, " %12.3g %10s %13.3g on %s", rail.median_gbps, usec,
				figures[rail.slowest].gbps,
				mori_port_node(report->run, rail.slowest));
		fputc('\n', page->out);
	}
}
