#ifndef MORI_COLLECT_ACCESS_H
#define MORI_COLLECT_ACCESS_H

/**
 * mori_device_access() - whether the node's user can use a device node
 * Return: "ok", "absent", "forbidden" (by its mode), or "blocked" (by a device cgroup or a driver).
 */
const char *mori_device_access(const char *root, const char *path);

#endif
