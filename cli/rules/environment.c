/* The user's MORI_ variables: misspelt, out of range, or at odds with the node. */
#include <ctype.h>

#include "cli/collect/variables.h"
#include "cli/rules/devices.h"
#include "runtime/base/env.h"

#define MOST_SLIPS 2
#define LONGEST_TIMEOUT 1e6

static const char *likely_meant(const char *name)
{
	MORI_AUTO_FREE char *upper = mori_change_case(mori_format("%s", name), toupper);
	const char *best = NULL;
	int least = MOST_SLIPS + 1;

	for (const struct mori_variable *known = mori_variables; known->name; known++) {
		int distance = mori_edit_distance(upper, known->name);

		if (distance < least) {
			least = distance;
			best = known->name;
		}
	}
	return best;
}

static void names_are_known(struct mori_case *c)
{
	mori_pass(c, "no MORI_ variable is misspelt");
	mori_each_fact(item, c->node, NODE_UNKNOWN_ENV) {
		const char *name = mori_json_text(item, "", ""), *meant = likely_meant(name);

		if (!meant) {
			mori_info(c, "%s is set, and means nothing to this version", name);
			continue;
		}
		mori_warn(c, "%s is set, and has no effect; did you mean %s?", name, meant);
		mori_fix(c, "export %s=\"$(printenv %s)\"", meant, mori_shell_word(c, name));
	}
}

static bool is_timeout(const char *value)
{
	char *end;
	double seconds = strtod(value, &end);

	return !*end && seconds > 0 && seconds <= LONGEST_TIMEOUT;
}

/* Returns NULL, or new text that says what the variable takes. */
static char *expectation(const struct mori_variable *variable, const char *value)
{
	MORI_AUTO_FREE char *lower = mori_change_case(mori_format("%s", value), tolower);
	size_t size;
	long number;
	bool flag;

	if (variable->kind == MORI_VARIABLE_NUMBER &&
	    mori_parse_long(value, variable->min, variable->max, &number))
		return variable->min < 0 ? mori_format("a whole number")
					 : mori_format("a number from %ld to %ld", variable->min,
						       variable->max);
	if (variable->kind == MORI_VARIABLE_BOOL && mori_parse_bool(value, &flag))
		return mori_format("1 or 0");
	if (variable->kind == MORI_VARIABLE_SIZE && mori_parse_size(value, &size))
		return mori_format("a size such as 512M or 4G");
	if (variable->kind == MORI_VARIABLE_SECONDS && !is_timeout(value))
		return mori_format("seconds above 0, and at most %g", LONGEST_TIMEOUT);
	if (variable->kind == MORI_VARIABLE_WORD &&
	    !mori_list_has(variable->words, variable->exact ? value : lower))
		return mori_format("one of %s", variable->words);
	return NULL;
}

static const char *value_of(const struct mori_case *c, const char *name)
{
	return mori_node_env(c->node, name, NULL);
}

static void values_are_valid(struct mori_case *c)
{
	mori_pass(c, "the MORI_ variables have valid values");
	for (const struct mori_variable *variable = mori_variables; variable->name; variable++) {
		const char *value = value_of(c, variable->name);
		MORI_AUTO_FREE char *expected = value ? expectation(variable, value) : NULL;

		if (!expected)
			continue;
		mori_find(c, variable->lenient ? MORI_WARN : MORI_FAIL,
			  "%s is '%.80s'; expected %s", variable->name, value, expected);
		mori_fix(c, "correct it, or: unset %s", variable->name);
	}
}

static long number_of(const struct mori_case *c, const char *name, long fallback)
{
	if (value_of(c, name))
		mori_parse_long(value_of(c, name), 0, INT_MAX, &fallback);
	return fallback;
}

static bool is_on(const struct mori_case *c, const char *name)
{
	bool on = false;

	return value_of(c, name) && !mori_parse_bool(value_of(c, name), &on) && on;
}

static void contradict(struct mori_case *c, enum mori_severity status, const char *name,
		       const char *format, ...) MORI_PRINTF(4, 5);

static void contradict(struct mori_case *c, enum mori_severity status, const char *name,
		       const char *format, ...)
{
	MORI_AUTO_FREE char *but = MORI_FORMAT_ARGUMENTS(format);

	mori_find(c, status, "%s is %.80s, but %s", name, value_of(c, name), but);
	mori_fix(c, "unset %s", name);
}

static void judge_against_nics(struct mori_case *c)
{
	long mtu = number_of(c, "MORI_IB_PATH_MTU", 0), count = 0;
	const json_t *small = NULL;

	mori_each_fabric_nic(nic, c->node) {
		count++;
		if (!small && mori_fact_is(nic, NIC_STATE, "ACTIVE") &&
		    mori_fact_int(nic, NIC_MTU, mtu) < mtu)
			small = nic;
	}
	if (small)
		contradict(c, MORI_FAIL, "MORI_IB_PATH_MTU", "the MTU of %s is %ld",
			   mori_fact_text(small, NIC_NAME, "?"), mori_fact_int(small, NIC_MTU, -1));
	if (count && number_of(c, "MORI_IO_RDMA_NIC_IDX", 0) >= count)
		contradict(c, MORI_WARN, "MORI_IO_RDMA_NIC_IDX",
			   "the fabric NICs count from 0 to %ld", count - 1);
	if (count && number_of(c, "MORI_IO_NUM_NICS_PER_TRANSFER", 0) > count)
		contradict(c, MORI_WARN, "MORI_IO_NUM_NICS_PER_TRANSFER",
			   "there are %ld fabric NICs", count);
}

static void judge_against_gpus(struct mori_case *c)
{
	const char *heap = value_of(c, "MORI_SHMEM_HEAP_SIZE");
	long least = LONG_MAX;
	bool linked = false;
	size_t size;

	mori_each_amd_gpu(gpu, c) {
		least = MIN(least, mori_fact_int(gpu, GPU_VRAM, LONG_MAX));
		linked |= json_array_size(mori_fact(gpu, GPU_XGMI)) > 0;
	}
	if (heap && !mori_parse_size(heap, &size) && size > (size_t)least)
		contradict(c, MORI_FAIL, "MORI_SHMEM_HEAP_SIZE", "a GPU has only %ld GiB",
			   least >> 30);
	if (linked && is_on(c, "MORI_DISABLE_P2P"))
		contradict(c, MORI_WARN, "MORI_DISABLE_P2P",
			   "the GPUs have xGMI, which is several times faster than the NICs");
	if (mori_fact_is(c->node, CHOICE_BASIS, "nearest") && is_on(c, "MORI_DISABLE_TOPO"))
		contradict(c, MORI_WARN, "MORI_DISABLE_TOPO",
			   "the GPUs have NICs of their own, which jobs then may not use");
	if (is_on(c, "MORI_ENABLE_DMABUF_REG") && mori_fact_false(c->node, SOFTWARE_P2PDMA))
		contradict(c, MORI_WARN, "MORI_ENABLE_DMABUF_REG",
			   "the kernel lacks CONFIG_PCI_P2PDMA");
}

static void values_fit_the_node(struct mori_case *c)
{
	json_t *control = mori_fact_find(c->node, NODE_INTERFACES, INTERFACE_NAME,
					 mori_fact_text(c->node, CONTROL_INTERFACE, NULL));

	mori_pass(c, "no MORI_ variable contradicts this node");
	judge_against_nics(c);
	judge_against_gpus(c);
	if (!value_of(c, "MORI_SOCKET_IFNAME"))
		return;
	if (mori_fact_is(c->node, CONTROL_STATE, "absent"))
		contradict(c, MORI_FAIL, "MORI_SOCKET_IFNAME", "this node has no such interface");
	else if (strstr(mori_fact_text(c->node, CONTROL_STATE, ""), "down"))
		contradict(c, MORI_FAIL, "MORI_SOCKET_IFNAME", "that interface is down");
	else if (mori_fact_false(control, INTERFACE_IPV4) &&
		 mori_fact_false(control, INTERFACE_IPV6))
		contradict(c, MORI_FAIL, "MORI_SOCKET_IFNAME", "that interface has no address");
}

static void control_interface_is_known(struct mori_case *c)
{
	const char *interface = mori_fact_text(c->node, CONTROL_INTERFACE, NULL);
	bool named = value_of(c, "MORI_SOCKET_IFNAME");

	if (!mori_has_hardware_nic(c->node) || !mori_fact(c->node, NODE_CONTROL))
		return;
	if (interface) {
		mori_pass(c, "jobs give peers the address of %s, %s", interface,
			  named ? "as MORI_SOCKET_IFNAME says" : "which has the default route");
	} else if (!named) {
		mori_info(c,
			  "there is no default route, so jobs guess which address to give peers");
		mori_fix(
			c,
			"export MORI_SOCKET_IFNAME=INTERFACE, naming one that every node can reach");
	}
}

const struct mori_rule mori_environment_rules[] = {
	{ "host.env_names", MORI_PER_NODE, names_are_known,
	  "a misspelt variable is ignored without a word", "correct its name" },
	{ "host.env_values", MORI_PER_NODE, values_are_valid,
	  "a job refuses a value that it cannot read, or runs on a default", "correct the value" },
	{ "host.env_conflicts", MORI_PER_NODE, values_fit_the_node,
	  "settings copied from another cluster hang a job, or slow it", "unset the variable" },
	{ "host.env_interface", MORI_PER_NODE, control_interface_is_known,
	  "ranks meet over TCP first, and hang on an address that the others cannot reach" },
	{ 0 },
};
