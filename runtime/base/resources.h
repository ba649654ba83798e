/* What this process may still take of the machine. */
#ifndef MORI_BASE_RESOURCES_H
#define MORI_BASE_RESOURCES_H

#include <stddef.h>

/** mori_available_memory() - host memory to be had without swapping; 0 or -errno, not logged */
int mori_available_memory(size_t *bytes);

/**
 * mori_reserve_descriptors() - see that @count more descriptors can be opened
 *
 * If the soft limit would leave few others, it is raised to the hard limit.
 * Return: 0, or -EMFILE (logged) with the limit that is needed.
 */
int mori_reserve_descriptors(int count);

#endif
