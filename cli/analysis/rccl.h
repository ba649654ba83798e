/* How RCCL and NCCL read their lists of devices. */
#ifndef MORI_ANALYSIS_RCCL_H
#define MORI_ANALYSIS_RCCL_H

#include <stdbool.h>

/* RCCL reads no more entries of NCCL_IB_HCA than this. */
#define MORI_RCCL_MAX_HCAS 32

/**
 * mori_rccl_picks() - whether a list such as NCCL_IB_HCA's picks @name; NULL picks everything
 * @port: -1 for an interface
 * @most: how many entries RCCL reads of this list
 *
 * An entry is a prefix, and may end in :PORT. A leading ^ excludes, and then = asks for whole
 * names.
 */
bool mori_rccl_picks(const char *list, const char *name, long port, int most);

#endif
