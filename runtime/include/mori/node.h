/*
 * What hardware a node has, for scripts that choose by it.
 *
 * Calls return 0 or a negative errno, with the reason in mori_last_error().
 */
#ifndef MORI_NODE_H
#define MORI_NODE_H

#include <mori/base.h>

#ifdef __cplusplus
extern "C" {
#endif

#define MORI_NODE_NAME_SIZE 32

/**
 * mori_node_gpu_arch() - get the architecture of a node's first GPU
 *
 * Writes a name such as "gfx942" or "sm_90" to arch, or "cpu" if there is no GPU. root is NULL for
 * the running machine, or a folder with a copy of another machine's /sys.
 *
 * Returns 0, -ENODEV if a GPU has no usable driver, or another negative errno.
 */
MORI_API int mori_node_gpu_arch(const char *root, char arch[MORI_NODE_NAME_SIZE]);

/**
 * mori_node_nic_type() - get the type of most of a node's fabric NICs
 *
 * Writes "ionic", "bnxt", "mlx5", "other" or "none" to type. root is NULL for the running machine,
 * or a folder with a copy of another machine's /sys.
 *
 * Returns 0 or a negative errno.
 */
MORI_API int mori_node_nic_type(const char *root, char type[MORI_NODE_NAME_SIZE]);

#ifdef __cplusplus
}
#endif

#endif
