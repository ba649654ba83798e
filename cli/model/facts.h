/* A node's facts. */
#ifndef MORI_MODEL_FACTS_H
#define MORI_MODEL_FACTS_H

#include "cli/util/json.h"

/* Loops over the facts of a node's fabric NICs that have an RDMA device. */
#define mori_each_fabric_nic(nic, node)                                                            \
	mori_each(nic, mori_json(node, "nics"))                                                    \
		if (mori_json_true(nic, "fabric") && mori_json_true(nic, "has_device"))

#endif
