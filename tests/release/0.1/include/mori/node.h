/*
 * What hardware a node has, for scripts that choose by it.
 *
 * Calls return 0 or a negative errno, with the reason in mori_last_error(). @root is NULL for the
 * running machine, or a folder that holds a copy of another's /sys.
 */
#ifndef MORI_NODE_H
#define MORI_NODE_H

#include <mori/base.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MORI_NODE_NAME_SIZE 32

/** mori_node_gpu_arch() - of the first GPU, such as "gfx942" or "sm_90"; "cpu" if there is none */
MORI_API int mori_node_gpu_arch(const char *root, char arch[MORI_NODE_NAME_SIZE]);

/** mori_node_nic_type() - of most fabric NICs: "ionic", "bnxt", "mlx5", "other" or "none" */
MORI_API int mori_node_nic_type(const char *root, char type[MORI_NODE_NAME_SIZE]);

#ifdef __cplusplus
}
#endif

#endif
