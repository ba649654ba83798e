/* The library that shows a process the model's NICs, in place of the kernel's. */
#ifndef TESTS_PROVIDERS_PRELOAD_H
#define TESTS_PROVIDERS_PRELOAD_H

#include <dlfcn.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "tests/providers/wire.h"

/* Defines the symbol NAME, under another name in C so that libc's macros do not apply. */
#define REPLACE(type, name, ...)                                                                   \
	__attribute__((visibility("default"))) type replaced_##name(__VA_ARGS__) __asm__(#name);   \
	type replaced_##name(__VA_ARGS__)

/* The definition that REPLACE() hides. */
#define NEXT(name)                                                                                 \
	__extension__({                                                                            \
		static void *_Atomic next;                                                         \
		if (!next)                                                                         \
			next = dlsym(RTLD_NEXT, #name);                                            \
		(__typeof__(&replaced_##name))next;                                                \
	})

/* The folder of this run, or "" outside one, and the emulated node that this process is on. */
const char *rig_folder(void);
int rig_node(void);

int open_uverbs(int number);
/* Makes the status of an open uverbs file that of a character device. */
void describe_uverbs(int fd, struct stat *status);

/* The file of this process's mailbox, whose thread it starts; -1 while libcuda is not loaded. */
int gpu_mailbox(void);

#endif
