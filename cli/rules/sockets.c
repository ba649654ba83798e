/* The interfaces on which RCCL's and Gloo's ranks rendezvous. */
#include "cli/analysis/rccl.h"
#include "cli/rules/rules.h"

#define MOST_RCCL_INTERFACES 16

/* Both libraries ignore a value of one letter. */
static const char *list_of(const struct mori_case *c, const char *variable)
{
	const char *list = mori_node_env(c->node, variable, "");

	return strlen(list) > 1 ? list : NULL;
}

static void advise(struct mori_case *c, const char *variable, const char *prefix)
{
	const char *routed = mori_fact_text(c->node, CONTROL_INTERFACE, NULL);
	MORI_AUTO_FREE char *value = mori_format("%s%s", prefix, routed ? routed : "INTERFACE");

	mori_fix(c, "export %s=%s%s", variable, mori_shell_word(c, value),
		 routed ? "" : ", naming one that every node can reach");
}

static bool is_private(const char *name)
{
	return !strcmp(name, "lo") || mori_starts_with(name, "docker");
}

/* Loopback is a fair choice for a job on one node, if somebody chose it. */
static void report_private(struct mori_case *c, const char *variable, const char *name, bool chosen)
{
	mori_find(c, chosen && mori_run_size(c->run) == 1 ? MORI_INFO : MORI_WARN,
		  "%s picks %s, which other nodes cannot reach", variable, name);
}

/* The order of getifaddrs(), by family and then index; -1 without an address that may be used. */
static double place_of(const json_t *interface, const char *family)
{
	double index = MIN(MAX(mori_fact_real(interface, INTERFACE_INDEX, INT_MAX), 0), INT_MAX);

	if (mori_fact_true(interface, INTERFACE_IPV4) && !mori_same(family, "AF_INET6"))
		return index;
	if (mori_fact_true(interface, INTERFACE_IPV6) && !mori_same(family, "AF_INET"))
		return index + INT_MAX;
	return -1;
}

static bool has_unknown_addresses(const json_t *interface)
{
	return !mori_fact(interface, INTERFACE_IPV6);
}

/* RCCL takes the first that matches. Only newer releases pass over one that is down. */
static void judge_rccl(struct mori_case *c, const char *list)
{
	const char *family = mori_node_env(c->node, "NCCL_SOCKET_FAMILY", NULL), *name;
	bool any_named = false, any_unknown = false, any_up = false;
	json_t *first = NULL;

	mori_each_fact(interface, c->node, NODE_INTERFACES) {
		if (!mori_rccl_picks(list, mori_fact_text(interface, INTERFACE_NAME, ""), -1,
				     MOST_RCCL_INTERFACES))
			continue;
		any_named = true;
		any_unknown |= has_unknown_addresses(interface);
		if (place_of(interface, family) < 0)
			continue;
		any_up |= !mori_fact_false(interface, INTERFACE_UP);
		if (!first || place_of(interface, family) < place_of(first, family))
			first = interface;
	}
	name = mori_fact_text(first, INTERFACE_NAME, "?");
	if (!first && any_unknown) {
		mori_unknown(
			c, "whether an interface of NCCL_SOCKET_IFNAME has an address is unknown");
		return;
	}
	if (!first)
		mori_fail(c, "NCCL_SOCKET_IFNAME is '%.80s', which matches no interface %s", list,
			  any_named ? "with an address that RCCL may use" : "of this node");
	else if (is_private(name))
		report_private(c, "NCCL_SOCKET_IFNAME", name, *list != '^');
	else if (mori_fact_false(first, INTERFACE_UP))
		mori_find(c, any_up ? MORI_WARN : MORI_FAIL,
			  "NCCL_SOCKET_IFNAME picks %s, which is down", name);
	else
		return;
	advise(c, "NCCL_SOCKET_IFNAME", "=");
}

static void judge_gloo_interface(struct mori_case *c, const char *name)
{
	json_t *interface = mori_fact_find(c->node, NODE_INTERFACES, INTERFACE_NAME, name);

	if (interface && place_of(interface, NULL) < 0 && has_unknown_addresses(interface)) {
		mori_unknown(c, "whether GLOO_SOCKET_IFNAME's %s has an address is unknown", name);
		return;
	}
	if (!interface)
		mori_fail(
			c,
			"GLOO_SOCKET_IFNAME has '%.40s', which is no interface of this node; Gloo takes only whole names",
			name);
	else if (place_of(interface, NULL) < 0)
		mori_fail(c, "GLOO_SOCKET_IFNAME picks %s, which has no address", name);
	else if (is_private(name))
		report_private(c, "GLOO_SOCKET_IFNAME", name, true);
	else if (mori_fact_false(interface, INTERFACE_UP))
		mori_fail(c, "GLOO_SOCKET_IFNAME picks %s, which is down", name);
	else
		return;
	advise(c, "GLOO_SOCKET_IFNAME", "");
}

static void interfaces_can_be_used(struct mori_case *c)
{
	const char *rccl = list_of(c, "NCCL_SOCKET_IFNAME"),
		   *gloo = list_of(c, "GLOO_SOCKET_IFNAME");

	if (!mori_known(c, c->node, NODE_INTERFACES, "where RCCL's and Gloo's ranks meet"))
		return;
	mori_pass(c, "no variable gives RCCL or Gloo an interface that it cannot use");
	if (rccl)
		judge_rccl(c, rccl);
	/* Gloo uses every interface in its list. */
	mori_each_word(name, gloo ? gloo : "", ",")
		if (*name)
			judge_gloo_interface(c, name);
}

const struct mori_rule mori_socket_rules[] = {
	{ "host.env_sockets", MORI_PER_NODE, interfaces_can_be_used,
	  "RCCL and Gloo do not start without their interface, and hang on one that peers cannot reach" },
	{ 0 },
};
