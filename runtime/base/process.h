/* Other processes of this machine. Pids are reused, so a process is watched through a pidfd. */
#ifndef MORI_BASE_PROCESS_H
#define MORI_BASE_PROCESS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Safe to send as bytes. */
struct mori_process {
	uint64_t pid_namespace; /* a hash of the namespace and the boot id; 0 if unknown */
	uint64_t pid;
};

struct mori_process mori_process_self(void);

/**
 * mori_process_open() - a pidfd, which becomes readable when @process has ended
 * Return: the pidfd, or -errno (not logged), such as -ESRCH for one in another PID namespace.
 */
int mori_process_open(struct mori_process process);

bool mori_process_has_ended(int pidfd);

/** mori_process_read() - a process's parent, and its start in ms since the boot; 0 or -errno */
int mori_process_read(int pid, int *parent, int64_t *started_ms);

/**
 * mori_process_find_text() - search /proc/PID/@file, a list of NUL-terminated strings
 * @next: if not NULL, receives the string after the match
 */
bool mori_process_find_text(int pid, const char *file, const char *text, char *next, size_t size);

#endif
