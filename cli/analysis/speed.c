#include "cli/analysis/speed.h"

#include <math.h>
#include <stdlib.h>

#define FLOOR 0.75
/* A software device's speed is that of a CPU which has other work. */
#define SOFTWARE_FLOOR 0.25
#define DEFAULT_MAX_USEC 10
/* What PCIe's packet headers leave of a link, at the usual payload sizes. */
#define PCIE_EFFICIENCY 0.9
#define MAX_PCIE_DEPTH 32

struct mori_yardstick mori_yardstick_of(const struct mori_run *run)
{
	return (struct mori_yardstick){ mori_json_real(run->facts, "settings.min_gbps", 0),
					mori_json_real(run->facts, "settings.max_usec", 0) };
}

double mori_allowed_gbps(const json_t *node, const json_t *nic)
{
	const char *address = mori_json_text(nic, "pci", NULL);
	double allowed = mori_json_real(nic, "gbps", 0);

	/* A hypervisor makes up the links that its guest sees. */
	if (mori_json_true(node, "host.virtual_machine"))
		return allowed;
	for (int depth = 0; address && depth < MAX_PCIE_DEPTH; depth++) {
		json_t *function = json_object_get(mori_json(node, "pci"), address);
		double speed = mori_json_real(function, "speed", 0);
		double gbps = speed * mori_json_real(function, "width", 0) *
			      (speed < 8 ? 8.0 / 10 : 128.0 / 130) * PCIE_EFFICIENCY;

		if (gbps > 0)
			allowed = MIN(allowed, gbps);
		address = mori_json_text(function, "parent", NULL);
	}
	return allowed;
}

static double rate_of(const struct mori_mesh *mesh, const struct mori_probe *probe)
{
	double rate = MIN(mesh->ports[probe->from].rate_gbps, mesh->ports[probe->to].rate_gbps);

	return rate > 0 ? rate : 1;
}

double mori_speed_share(const struct mori_mesh *mesh, const struct mori_probe *probe)
{
	return probe->kind == MORI_BANDWIDTH ? probe->figure / rate_of(mesh, probe) : 0;
}

double mori_usual_share(const struct mori_mesh *mesh, bool gpu)
{
	double *shares = NULL, median;
	size_t count = 0;

	for (int i = 0; i < mesh->probe_count && mori_mesh_is_fleet(mesh); i++) {
		const struct mori_probe *probe = &mesh->probes[i];

		if (!probe->rail || probe->gpu != gpu || mori_speed_share(mesh, probe) <= 0)
			continue;
		shares = mori_grow(shares, count, sizeof(*shares));
		shares[count++] = mori_speed_share(mesh, probe);
	}
	median = count ? mori_median(shares, count) : 0;
	free(shares);
	return median;
}

struct mori_limit mori_speed_limit(const struct mori_yardstick *yardstick,
				   const struct mori_mesh *mesh, const struct mori_probe *probe)
{
	const struct mori_port *from = &mesh->ports[probe->from], *to = &mesh->ports[probe->to];
	bool software = from->software || to->software;
	struct mori_limit floor = { FLOOR * MIN(from->allowed_gbps, to->allowed_gbps),
				    "75% of what the ports and PCIe links allow" };
	struct mori_limit fleet = {
		(software ? SOFTWARE_FLOOR : FLOOR) * yardstick->usual_share * rate_of(mesh, probe),
		software ? "25% of the fleet's median" : "75% of the fleet's median"
	};

	if (probe->kind == MORI_LATENCY && yardstick->max_usec > 0)
		return (struct mori_limit){ yardstick->max_usec, "--max-lat" };
	if (probe->kind == MORI_LATENCY)
		return (struct mori_limit){ software ? 0 : DEFAULT_MAX_USEC, "the default" };
	if (yardstick->min_gbps > 0)
		floor = (struct mori_limit){ yardstick->min_gbps, "--min-bw" };
	return fleet.value > floor.value ? fleet : floor;
}

double mori_speed_badness(const struct mori_yardstick *yardstick, const struct mori_mesh *mesh,
			  const struct mori_probe *probe)
{
	double limit;

	if (probe->outcome == MORI_BROKE)
		return INFINITY;
	if (probe->figure <= 0)
		return -1;
	limit = mori_speed_limit(yardstick, mesh, probe).value;
	if (probe->kind == MORI_LATENCY)
		return limit > 0 ? MAX(probe->figure / limit - 1, 0) : 0;
	return MAX(limit / probe->figure - 1, 0);
}
