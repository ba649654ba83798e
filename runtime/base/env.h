/*
 * Settings from the environment. An unset or empty variable leaves @value as it was; a bad one is
 * a logged -EINVAL that names the variable, never a silent default.
 */
#ifndef MORI_BASE_ENV_H
#define MORI_BASE_ENV_H

#include <stdbool.h>
#include <stddef.h>

/** mori_env_text() - the variable's value, or NULL if it is unset or empty */
const char *mori_env_text(const char *name);

/**
 * mori_env_add() - as putenv() of a static NAME=VALUE, but safe while other threads call getenv()
 * Return: 0 or -ENOMEM, which is not logged.
 */
int mori_env_add(const char *assignment);

int mori_env_long(const char *name, long min, long max, long *value);
int mori_env_int(const char *name, long min, long max, int *field);
int mori_env_size(const char *name, size_t *value);
int mori_env_bool(const char *name, bool *value);

/** mori_parse_bool() - read 1, true, on, yes or 0, false, off, no; returns 0 or -EINVAL */
int mori_parse_bool(const char *text, bool *value);

#endif
