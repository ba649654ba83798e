#include "runtime/base/env.h"

#include <stdlib.h>
#include <strings.h>
#include <sys/mman.h>
#include <unistd.h>

#include "runtime/base/log.h"

const char *mori_env_text(const char *name)
{
	const char *text = getenv(name);

	return text && *text ? text : NULL;
}

/* setenv() would free the array that readers may be walking. No array is ever freed here. */
int mori_env_add(const char *assignment)
{
	size_t name_length = strcspn(assignment, "=") + 1, count = 0, kept = 0;
	char **old = __atomic_load_n(&environ, __ATOMIC_ACQUIRE), **entries;

	while (old && old[count])
		count++;
	/* Not from malloc(), where it would look like a leak after the next setenv(). */
	entries = mmap(NULL, (count + 2) * sizeof(*entries), PROT_READ | PROT_WRITE,
		       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (entries == MAP_FAILED)
		return -ENOMEM;
	for (size_t i = 0; i < count && old[i]; i++)
		if (strncmp(old[i], assignment, name_length) != 0)
			entries[kept++] = old[i];
	entries[kept] = (char *)assignment;
	__atomic_store_n(&environ, entries, __ATOMIC_RELEASE);
	return 0;
}

int mori_env_long(const char *name, long min, long max, long *value)
{
	const char *text = mori_env_text(name);

	if (text && mori_parse_long(text, min, max, value))
		return mori_log_error(EINVAL, "%s is '%s'; expected a number from %ld to %ld", name,
				      text, min, max);
	return 0;
}

int mori_env_int(const char *name, long min, long max, int *field)
{
	long value = *field;
	int err = mori_env_long(name, min, max, &value);

	*field = (int)value;
	return err;
}

int mori_env_size(const char *name, size_t *value)
{
	const char *text = mori_env_text(name);

	if (text && mori_parse_size(text, value))
		return mori_log_error(EINVAL, "%s is '%s'; expected a size such as 512M or 1.5G",
				      name, text);
	return 0;
}

int mori_parse_bool(const char *text, bool *value)
{
	static const char *const words[] = { "0", "1", "false", "true", "off", "on", "no", "yes" };

	for (size_t i = 0; i < ARRAY_SIZE(words); i++) {
		if (!strcasecmp(text, words[i])) {
			*value = i % 2;
			return 0;
		}
	}
	return -EINVAL;
}

int mori_env_bool(const char *name, bool *value)
{
	const char *text = mori_env_text(name);

	if (text && mori_parse_bool(text, value))
		return mori_log_error(EINVAL, "%s is '%s'; expected 1 or 0", name, text);
	return 0;
}
