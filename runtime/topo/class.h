/* The service level and traffic class that `mori setup` recorded. */
#ifndef MORI_TOPO_CLASS_H
#define MORI_TOPO_CLASS_H

#define MORI_CLASS_FILE "/var/lib/mori/class"
#define MORI_CLASS_FORMAT "MORI_RDMA_SL=%d\nMORI_RDMA_TC=%d\n"

/**
 * mori_class_recorded() - what jobs use when MORI_RDMA_SL and MORI_RDMA_TC are unset
 * Return: 0; -ENOENT if nothing was recorded; another -errno if it cannot be read. Logs nothing.
 */
int mori_class_recorded(const char *root, int *service_level, int *traffic_class);

#endif
