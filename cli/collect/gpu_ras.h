/* The text of amdgpu's RAS files. */
#ifndef MORI_COLLECT_GPU_RAS_H
#define MORI_COLLECT_GPU_RAS_H

#include "cli/model/facts.h"

/** mori_ras_block_of() - as new text, the block whose counts are in the file @name; or NULL */
char *mori_ras_block_of(const char *name);

/**
 * mori_ras_add_counts() - add @block's counts in @text to the sums in @readings
 * Return: false, with nothing added, if @text is not a count file's.
 */
bool mori_ras_add_counts(const char *block, const char *text, json_t *readings);

/** mori_ras_count_bad_pages() - set the bad pages of @readings from @text, or set them unread */
void mori_ras_count_bad_pages(const char *text, json_t *readings);

#endif
