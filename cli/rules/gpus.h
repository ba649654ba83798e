/* What the files of GPU rules share. */
#ifndef MORI_RULES_GPUS_H
#define MORI_RULES_GPUS_H

#include "cli/rules/devices.h"

#define MORI_BOARD_SIZE 8
#define MORI_POWER_CYCLE                                                                           \
	"read the kernel log with 'sudo mori diagnose', then power cycle the node through its "    \
	"BMC " MORI_ENDS_JOBS

/** mori_gpu_is_board_model() - whether it comes eight to a board, each linked to all the others */
bool mori_gpu_is_board_model(const json_t *gpu);

/** mori_gpu_is_on_board() - the same, outside a VM, which may be given only some of them */
bool mori_gpu_is_on_board(const struct mori_case *c, const json_t *gpu);

/** mori_count_on_board() - how many of the node's GPUs are */
int mori_count_on_board(const struct mori_case *c);

/** mori_nic_lost_gpu() - whether @nic is of the fabric's model, and its GPU is gone */
bool mori_nic_lost_gpu(const struct mori_case *c, const json_t *nic);

/** mori_case_at_readings() - point the case at @gpu; returns its readings, or reports them unknown
 */
json_t *mori_case_at_readings(struct mori_case *c, const json_t *gpu);

#endif
