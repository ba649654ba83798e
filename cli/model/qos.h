/* A NIC's QoS and DCQCN, between their structs and their facts. */
#ifndef MORI_MODEL_QOS_H
#define MORI_MODEL_QOS_H

#include "cli/model/facts.h"
#include "vendors/state.h"
#include "vendors/vendor.h"

/** mori_vendor_of() - the plugin for the NIC with these facts, or NULL */
const struct mori_vendor_ops *mori_vendor_of(const json_t *nic);

enum mori_view {
	MORI_VIEW_PLUGIN,
	MORI_VIEW_INFINIBAND, /* which has neither PFC nor DCQCN */
	MORI_VIEW_SOFTWARE,
	MORI_VIEW_VIRTUAL,
	MORI_VIEW_NO_PLUGIN,
};

/** mori_view_of() - whether a plugin can see the QoS of the NIC with these facts, or why not */
enum mori_view mori_view_of(const json_t *nic);

json_t *mori_qos_to_fact(const struct mori_qos *qos);
json_t *mori_dcqcn_to_fact(const struct mori_dcqcn *dcqcn);

/* These are false if @nic's fact is unread or damaged. */
bool mori_qos_of(const json_t *nic, struct mori_qos *qos);
bool mori_dcqcn_of(const json_t *nic, struct mori_dcqcn *dcqcn);

#endif
