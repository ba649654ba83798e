/*
 * What a vendor's tool says of ports. One slow call covers every NIC of the node, while counters
 * are read NIC by NIC, so the process keeps the latest answer. Any thread may call these.
 */
#ifndef MORI_COLLECT_LINK_TOOLS_H
#define MORI_COLLECT_LINK_TOOLS_H

#include "vendors/reading.h"

struct mori_tool_links {
	int count;
	struct {
		char netdev[IF_NAMESIZE];
		struct mori_port_status status;
	} ports[MORI_MAX_MEMBERS];
	struct mori_vendor_error error; /* why a part is missing, or "" */
	int64_t time;			/* of the answer, by mori_now() */
};

enum mori_tool_age {
	MORI_TOOL_KEPT,	  /* run nothing */
	MORI_TOOL_RECENT, /* of the last few seconds */
	MORI_TOOL_NEXT,	  /* newer than the last that this NIC got in this way */
};

/** mori_link_tools_keep() - keep what collection has read; only these NICs are ever asked about */
void mori_link_tools_keep(const struct mori_reading *reading);

/**
 * mori_link_tools_read() - false if no tool covers the RDMA device @name
 *
 * The answer may be older than @age asks for: the tool is not run again if it failed at first, and
 * after a few seconds it gets only a tenth of the time.
 */
bool mori_link_tools_read(const char *name, enum mori_tool_age age, struct mori_tool_links *links);

#endif
