/* What the QoS and DCQCN rules share. */
#ifndef MORI_RULES_CLASS_H
#define MORI_RULES_CLASS_H

#include "cli/analysis/class.h"
#include "cli/rules/rules.h"

/** mori_class_of_case() - the class of the case's node, worked out once for all its NICs */
struct mori_choice mori_class_of_case(const struct mori_case *c);

/** mori_roce_class_in_use() - the node's class if the case's NIC carries it, else any of its own */
bool mori_roce_class_in_use(const struct mori_case *c, const struct mori_qos *qos,
			    struct mori_roce_class *roce);

/**
 * mori_setting_known() - whether the case's NIC has @fact, NIC_QOS or NIC_DCQCN
 * @read: whether that fact could be taken in
 *
 * If not, reports that @what does not apply, or is unknown and how to get it.
 */
bool mori_setting_known(struct mori_case *c, enum mori_fact fact, const char *what, bool read);

#endif
