/* Public structs that begin with their size, so that old and new callers can share a library. */
#ifndef MORI_SHMEM_SIZED_H
#define MORI_SHMEM_SIZED_H

#include "runtime/base/log.h"

/* Later versions of a struct are longer, and none will be this long. */
#define MORI_SIZED_LIMIT 4096

/** mori_sized_check() - validate the size field; @least is the first version's size */
static inline int mori_sized_check(const void *theirs, size_t least, const char *name)
{
	size_t size = theirs ? *(const size_t *)theirs : 0;

	if (!theirs)
		return mori_log_error(EINVAL, "the %s is NULL", name);
	if (size < least || size > MORI_SIZED_LIMIT)
		return mori_log_error(EINVAL, "the size in the %s is %zu; set it to its sizeof",
				      name, size);
	return 0;
}

/** mori_sized_read() - copy a caller's struct; a field that we do not know must be zero */
static inline int mori_sized_read(void *ours, size_t size, const void *theirs, size_t least,
				  const char *name)
{
	int err = mori_sized_check(theirs, least, name);
	size_t given = err ? 0 : *(const size_t *)theirs;

	memset(ours, 0, size);
	if (err)
		return err;
	for (size_t i = size; i < given; i++)
		if (((const char *)theirs)[i])
			return mori_log_error(E2BIG,
					      "the %s sets a field that libmori %s does not have",
					      name, MORI_VERSION);
	memcpy(ours, theirs, MIN(size, given));
	return 0;
}

/** mori_sized_write() - fill a caller's struct, leaving its size; what we do not know is zero */
static inline int mori_sized_write(void *theirs, const void *ours, size_t size, size_t least,
				   const char *name)
{
	int err = mori_sized_check(theirs, least, name);
	size_t given;

	if (err)
		return err;
	given = *(size_t *)theirs;
	memset(theirs, 0, given);
	memcpy(theirs, ours, MIN(size, given));
	*(size_t *)theirs = given;
	return 0;
}

/* @last is the last field of the struct's first version, and never changes. */
#define MORI_SIZE_THROUGH(type, last)                                                              \
	(offsetof(struct type, last) + sizeof(((struct type *)0)->last))
#define MORI_SIZED_READ(type, last, ours, theirs)                                                  \
	mori_sized_read(ours, sizeof(struct type), theirs, MORI_SIZE_THROUGH(type, last),          \
			"struct " #type)
#define MORI_SIZED_WRITE(type, last, theirs, ours)                                                 \
	mori_sized_write(theirs, ours, sizeof(struct type), MORI_SIZE_THROUGH(type, last),         \
			 "struct " #type)

#endif
