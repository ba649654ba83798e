#ifndef MORI_UTIL_PARALLEL_H
#define MORI_UTIL_PARALLEL_H

/** mori_parallel() - call @work for each index below @count, on up to @width threads, and wait */
void mori_parallel(int count, int width, void (*work)(void *context, int index), void *context);

#endif
