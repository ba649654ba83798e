/* Processes that work together must be built from the same sources, and compare this first. */
#ifndef MORI_BENCH_BUILD_ID_H
#define MORI_BENCH_BUILD_ID_H

#define MORI_BUILD_ID_SIZE 17

/* A digest of the sources in hexadecimal, the same for any compiler and architecture. */
extern const char mori_build_id[MORI_BUILD_ID_SIZE];

#endif
