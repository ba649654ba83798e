/* Reading the kernel's log, or the files that take its place. */

#include <errno.h>
#include <sys/klog.h>
#include <unistd.h>

#include "cli/collect/log_scan.h"
#include "cli/collect/node.h"
#include "cli/util/command.h"
#include "cli/util/input.h"
#include "runtime/base/clock.h"
#include "runtime/base/root.h"

#define BLOCK_SIZE 65536
#define MAX_LOG_SIZE (UINT64_C(16) << 30)
#define KERNEL_LOG_SECONDS 2
#define SYSLOG_READ_ALL 3
#define SYSLOG_SIZE 10

/* No pattern would match in these, and that would look like a clean log. */
static const char *why_not_text(const char *start, size_t size)
{
	static const char *const signs[][2] = {
		{ "\x1f\x8b", "it is compressed; use: zcat FILE | mori diagnose --log -" },
		{ "\x28\xb5\x2f\xfd",
		  "it is compressed; use: zstdcat FILE | mori diagnose --log -" },
		{ "\xfd\x37zXZ", "it is compressed; use: xzcat FILE | mori diagnose --log -" },
		{ "BZh9", "it is compressed; use: bzcat FILE | mori diagnose --log -" },
		{ "PK\x03\x04", "it is a zip archive; use: unzip -p FILE | mori diagnose --log -" },
		{ "LPKSHHRH",
		  "it is a journal; use: journalctl --file FILE | mori diagnose --log -" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(signs); i++)
		if (size >= strlen(signs[i][0]) && !memcmp(start, signs[i][0], strlen(signs[i][0])))
			return signs[i][1];
	return NULL;
}

static bool read_file(const char *path, json_t *log)
{
	struct mori_input *input = mori_input_open(mori_input_stream(path), MAX_LOG_SIZE);
	struct mori_log_scan *scan = mori_log_scan_new();
	const char *problem = NULL, *block;
	size_t size;
	bool read;

	for (bool first = true; !problem && (block = mori_input_next(input, &size));
	     first = false) {
		problem = first ? why_not_text(block, size) : NULL;
		mori_log_scan_feed(scan, block, size);
	}
	if (*input->problem)
		problem = input->problem;
	if (problem)
		mori_complain("cannot read the log %s: %s", path, problem);
	mori_log_scan_finish(scan, -1, log);
	read = !problem;
	mori_input_close(input);
	return read;
}

json_t *mori_log_read_files(char *const *paths, size_t count)
{
	MORI_AUTO_TEXT struct mori_text names = { 0 };
	json_t *log = json_object();
	bool read = true;

	for (size_t i = 0; read && i < count; i++) {
		read = read_file(paths[i], log);
		mori_text_item(&names, ", ", "%s",
			       strcmp(paths[i], "-") ? paths[i] : "standard input");
	}
	mori_fact_set_text(log, LOG_SOURCE, mori_text_get(&names));
	mori_fact_set_bool(log, LOG_GIVEN, true);
	if (read)
		return log;
	json_decref(log);
	return NULL;
}

/* Each read gives one record, and EPIPE says that older ones were overwritten meanwhile. */
static int read_kmsg(const char *root, struct mori_log_scan *scan)
{
	int64_t deadline = mori_deadline_in(KERNEL_LOG_SECONDS);
	int fd = mori_root_open(root, "/dev/kmsg"), err = -ETIMEDOUT;
	char block[BLOCK_SIZE];

	if (fd < 0)
		return fd;
	while (!mori_deadline_passed(deadline)) {
		ssize_t size = read(fd, block, sizeof(block));

		if (size > 0) {
			mori_log_scan_feed(scan, block, size);
		} else if (!size || (errno != EPIPE && errno != EINTR)) {
			err = !size || errno == EAGAIN ? 0 : -errno;
			break;
		}
	}
	close(fd);
	return err;
}

/* A container has no /dev/kmsg, but may be allowed the system call. */
static int read_syslog(struct mori_log_scan *scan)
{
	int size = klogctl(SYSLOG_SIZE, NULL, 0), err;
	MORI_AUTO_FREE char *text = NULL;

	if (size < 0)
		return -errno;
	text = mori_alloc(size, 1);
	size = klogctl(SYSLOG_READ_ALL, text, size);
	err = size < 0 ? -errno : 0;
	mori_log_scan_feed(scan, text, MAX(size, 0));
	return err;
}

static void read_kernel_log(const char *root, json_t *facts)
{
	struct mori_log_scan *scan = mori_log_scan_new();
	json_t *log = mori_fact_set(facts, NODE_LOG, json_object());
	int err = read_kmsg(root, scan);
	char uptime[64];

	if (err == -ENOENT && !*root)
		err = read_syslog(scan);
	mori_root_read(root, uptime, sizeof(uptime), "/proc/uptime");
	mori_log_scan_finish(scan, *uptime ? strtod(uptime, NULL) : -1, log);
	mori_fact_set_text(log, LOG_SOURCE, "the kernel log");
	if (err == -EPERM || err == -EACCES)
		mori_unread_needs_root(
			mori_fact_set_unread(facts, NODE_LOG, "only root on the host may read it"));
	else if (err)
		mori_fact_set_unread(facts, NODE_LOG, "/dev/kmsg: %s", strerror(-err));
}

static bool is_empty_port(const struct mori_pci_tree *tree, const struct mori_pci *port)
{
	for (size_t i = 0; i < tree->count; i++)
		if (tree->functions[i].parent == port)
			return false;
	return port->class_code >> 8 == 0x0604;
}

static bool is_below(const struct mori_pci *function, const struct mori_pci *bridge)
{
	while (function && function != bridge)
		function = function->parent;
	return function;
}

/* Whether @bridge, or one above it, still has a fabric NIC for each of its GPUs. */
static bool lacks_nothing(const struct mori_topo *topo, const struct mori_pci *bridge)
{
	for (; bridge; bridge = bridge->parent) {
		size_t nics = 0, gpus = 0;

		for (size_t i = 0; i < topo->nic_count; i++)
			nics += !topo->nics[i].incidental && is_below(topo->nics[i].pci, bridge);
		for (size_t i = 0; i < topo->gpu_count; i++)
			gpus += is_below(topo->gpus[i], bridge);
		if (gpus && nics == gpus)
			return true;
	}
	return false;
}

/* An empty port of a GPU's switch is where a device that fell off used to be, or a drive bay. */
static bool concerns_fabric(const struct mori_collection *node, const struct mori_pci *function)
{
	json_t *paths = mori_fact(node->facts, NODE_PCI);

	return json_object_get(paths, function->address) ||
	       (function->parent && json_object_get(paths, function->parent->address) &&
		is_empty_port(&node->topo->pci, function) &&
		!lacks_nothing(node->topo, function->parent));
}

void mori_collect_log(const struct mori_collection *node)
{
	if (node->options->log)
		mori_fact_set(node->facts, NODE_LOG, json_deep_copy(node->options->log));
	else if (node->topo->nic_count || node->topo->gpu_count)
		read_kernel_log(node->root, node->facts);
	mori_each_fact(event, mori_fact(node->facts, NODE_LOG), LOG_EVENTS) {
		const struct mori_pci *function =
			mori_pci_find(&node->topo->pci, mori_fact_text(event, EVENT_DEVICE, ""));

		if (function)
			mori_fact_set_bool(event, EVENT_CONCERNS_FABRIC,
					   concerns_fabric(node, function));
	}
}
