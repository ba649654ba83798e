/*
 * Reading modules under a deadline. A driver can sit in such a read for a minute, where not even
 * SIGKILL ends the thread and so its process cannot exit. A child therefore does the reading.
 */
#ifndef MORI_COLLECT_MODULE_READER_H
#define MORI_COLLECT_MODULE_READER_H

#include <stddef.h>

#include "vendors/module.h"

struct mori_module_request {
	const char *netdev;
	bool is_copy; /* see mori_module_fetch() */
	/* The answer. Its err is -ETIME if its turn did not come, and -ETIMEDOUT if it was slow. */
	struct mori_module_memory memory;
};

void mori_modules_read(struct mori_module_request *requests, size_t count, double seconds);

/** mori_module_reader_main() - be that child, given the words after `mori agent` and this flag */
#define MORI_MODULE_READER_FLAG "--read-modules"
int mori_module_reader_main(int count, char **words);

/**
 * mori_module_reader_is_stuck() - whether a read that timed out is still in its driver
 *
 * It then holds the kernel's RTNL lock, for which every ethtool request on any interface waits.
 */
bool mori_module_reader_is_stuck(void);

#endif
