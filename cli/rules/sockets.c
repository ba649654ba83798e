/* The interfaces on which RCCL's and Gloo's ranks meet. */
#include <stdlib.h>

#include "cli/rules/rccl.h"

#define MOST_RCCL_INTERFACES 16

/* Both libraries ignore a value of one letter. */
static const char *list_of(const struct mori_case *c, const char *variable)
{
	const char *list = mori_json_text(mori_json(c->node, "env"), variable, "");

	return strlen(list) > 1 ? list : NULL;
}

static void advise(struct mori_case *c, const char *variable, const char *prefix)
{
	const char *routed = mori_json_text(c->node, "control.interface", NULL);
	char *value = mori_format("%s%s", prefix, routed ? routed : "INTERFACE");

	mori_fix(c, "export %s=%s%s", variable, mori_shell_word(c, value),
		 routed ? "" : ", naming one that every node can reach");
	free(value);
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
	double index = MIN(MAX(mori_json_real(interface, "index", INT_MAX), 0), INT_MAX);

	if (mori_json_true(interface, "ipv4") && !mori_same(family, "AF_INET6"))
		return index;
	if (mori_json_true(interface, "ipv6") && !mori_same(family, "AF_INET"))
		return index + INT_MAX;
	return -1;
}

static bool has_unknown_addresses(const json_t *interface)
{
	return !mori_json(interface, "ipv6");
}

/* RCCL takes the first that matches. Only newer releases pass over one that is down. */
static void judge_rccl(struct mori_case *c, const char *list)
{
	const char *family = mori_json_text(c->node, "env.NCCL_SOCKET_FAMILY", NULL), *name;
	bool any_named = false, any_unknown = false, any_up = false;
	json_t *first = NULL;

	mori_each(interface, mori_json(c->node, "interfaces")) {
		if (!mori_rccl_picks(list, mori_json_text(interface, "name", ""), -1,
				     MOST_RCCL_INTERFACES))
			continue;
		any_named = true;
		any_unknown |= has_unknown_addresses(interface);
		if (place_of(interface, family) < 0)
			continue;
		any_up |= !mori_json_false(interface, "up");
		if (!first || place_of(interface, family) < place_of(first, family))
			first = interface;
	}
	name = mori_json_text(first, "name", "?");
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
	else if (mori_json_false(first, "up"))
		mori_find(c, any_up ? MORI_WARN : MORI_FAIL,
			  "NCCL_SOCKET_IFNAME picks %s, which is down", name);
	else
		return;
	advise(c, "NCCL_SOCKET_IFNAME", "=");
}

static void judge_gloo_interface(struct mori_case *c, const char *name)
{
	json_t *interface = mori_json_find(mori_json(c->node, "interfaces"), "name", name);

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
	else if (mori_json_false(interface, "up"))
		mori_fail(c, "GLOO_SOCKET_IFNAME picks %s, which is down", name);
	else
		return;
	advise(c, "GLOO_SOCKET_IFNAME", "");
}

/* Gloo uses every interface in its list. */
static void judge_gloo(struct mori_case *c, const char *list)
{
	char *copy = mori_format("%s", list), *rest = copy, *name;

	while ((name = strsep(&rest, ",")))
		if (*name)
			judge_gloo_interface(c, name);
	free(copy);
}

static void interfaces_can_be_used(struct mori_case *c)
{
	const char *rccl = list_of(c, "NCCL_SOCKET_IFNAME"),
		   *gloo = list_of(c, "GLOO_SOCKET_IFNAME");

	if (!mori_known(c, c->node, "interfaces", "where RCCL's and Gloo's ranks meet"))
		return;
	mori_pass(c, "no variable gives RCCL or Gloo an interface that it cannot use");
	if (rccl)
		judge_rccl(c, rccl);
	if (gloo)
		judge_gloo(c, gloo);
}

const struct mori_rule mori_socket_rules[] = {
	{ "host.env_sockets", MORI_PER_NODE, interfaces_can_be_used,
	  "RCCL and Gloo do not start without their interface, and hang on one that peers cannot reach" },
	{ 0 },
};
