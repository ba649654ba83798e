#include "cli/analysis/speed.h"

#include <math.h>

#define FLOOR 0.75
/* A software device's speed is that of a CPU which has other work. */
#define SOFTWARE_FLOOR 0.25
#define DEFAULT_MAX_USEC 10
/* What PCIe's packet headers leave of a link, at common payload sizes. */
#define PCIE_EFFICIENCY 0.9
#define MAX_PCIE_DEPTH 32

struct mori_thresholds mori_thresholds_of(const struct mori_run *run)
{
	return (struct mori_thresholds){ MAX(mori_fact_real(run->facts, RUN_MIN_GBPS, -1), 0),
					 MAX(mori_fact_real(run->facts, RUN_MAX_USEC, -1), 0) };
}

double mori_link_gbps(double gigatransfers, double lanes)
{
	if (gigatransfers <= 0 || lanes <= 0)
		return 0;
	return gigatransfers * lanes * (gigatransfers < 8 ? 0.8 : 128.0 / 130);
}

double mori_allowed_gbps(const json_t *node, const json_t *nic)
{
	const char *address = mori_fact_text(nic, DEVICE_PCI, NULL);
	double allowed = MAX(mori_fact_real(nic, NIC_GBPS, -1), 0);

	/* A hypervisor makes up the links that its guest sees. */
	if (mori_fact_true(node, HOST_VIRTUAL_MACHINE))
		return allowed;
	for (int depth = 0; address && depth < MAX_PCIE_DEPTH; depth++) {
		json_t *function = mori_node_pci(node, address);
		double gbps =
			PCIE_EFFICIENCY * mori_link_gbps(mori_fact_real(function, PCIE_SPEED, -1),
							 mori_fact_real(function, PCIE_WIDTH, -1));

		if (gbps > 0)
			allowed = MIN(allowed, gbps);
		address = mori_fact_text(function, PCIE_PARENT, NULL);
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

double mori_fleet_share(const struct mori_mesh *mesh, bool gpu)
{
	MORI_AUTO_FREE double *shares = NULL;
	size_t count = 0;

	for (int i = 0; i < mesh->probe_count && mori_mesh_is_fleet(mesh); i++) {
		const struct mori_probe *probe = &mesh->probes[i];

		if (!probe->rail || probe->gpu != gpu || mori_speed_share(mesh, probe) <= 0)
			continue;
		shares = mori_grow(shares, count, sizeof(*shares));
		shares[count++] = mori_speed_share(mesh, probe);
	}
	return count ? mori_median(shares, count) : 0;
}

struct mori_limit mori_speed_limit(const struct mori_thresholds *thresholds,
				   const struct mori_mesh *mesh, const struct mori_probe *probe)
{
	const struct mori_port *from = &mesh->ports[probe->from], *to = &mesh->ports[probe->to];
	bool software = from->software || to->software;
	struct mori_limit floor = { FLOOR * MIN(from->allowed_gbps, to->allowed_gbps),
				    "75% of what the ports and PCIe links allow" };
	struct mori_limit fleet = { (software ? SOFTWARE_FLOOR : FLOOR) * thresholds->fleet_share *
					    rate_of(mesh, probe),
				    software ? "25% of the fleet's median"
					     : "75% of the fleet's median" };

	if (probe->kind == MORI_LATENCY && thresholds->max_usec > 0)
		return (struct mori_limit){ thresholds->max_usec, "--max-lat" };
	if (probe->kind == MORI_LATENCY)
		return (struct mori_limit){ software ? 0 : DEFAULT_MAX_USEC, "the default" };
	if (thresholds->min_gbps > 0)
		floor = (struct mori_limit){ thresholds->min_gbps, "--min-bw" };
	return fleet.value > floor.value ? fleet : floor;
}

double mori_speed_badness(const struct mori_thresholds *thresholds, const struct mori_mesh *mesh,
			  const struct mori_probe *probe)
{
	double limit;

	if (probe->outcome == MORI_BROKE)
		return INFINITY;
	if (probe->figure <= 0)
		return -1;
	limit = mori_speed_limit(thresholds, mesh, probe).value;
	if (probe->kind == MORI_LATENCY)
		return limit > 0 ? MAX(probe->figure / limit - 1, 0) : 0;
	return MAX(limit / probe->figure - 1, 0);
}
