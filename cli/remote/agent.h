/* The end of a peer connection that does the work: it reads its node and sends the probes. */
#ifndef MORI_REMOTE_AGENT_H
#define MORI_REMOTE_AGENT_H

#include "cli/collect/node.h"

enum mori_agent_kind {
	MORI_AGENT_THREAD,
	MORI_AGENT_PROCESS, /* ends the moment that its caller is gone, even in mid-request */
	MORI_AGENT_RANK,    /* the same, but with status 0, or the launcher would end rank 0 too */
};

/** mori_agent_serve() - greet, and answer requests until the stream ends; returns an exit status */
int mori_agent_serve(int in, int out, enum mori_agent_kind kind);

#endif
