/* The nodes that a command line names, and how to reach them. */
#ifndef MORI_REMOTE_TARGETS_H
#define MORI_REMOTE_TARGETS_H

#include <argp.h>

#include "cli/remote/peer.h"
#include "cli/util/hosts.h"

struct mori_targets {
	struct mori_reach reach;
	struct mori_hosts hosts;
	bool from_file;
	struct mori_target_argument {
		const char *text;
		bool is_file;
	} * arguments; /* kept until all options are known */
	int argument_count;
};

/* A child parser for PEER..., --hosts, --remote-exec, --token and --listen, into the struct. */
extern const struct argp mori_targets_argp;

/* The same without --token and --listen, for a command that needs a login on each node. */
extern const struct argp mori_login_targets_argp;

#endif
