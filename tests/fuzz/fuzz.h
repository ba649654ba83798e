/* What the fuzz targets share. docs/limits.md says how to run them. */
#ifndef MORI_TESTS_FUZZ_H
#define MORI_TESTS_FUZZ_H

#include <stdint.h>
#include <stdlib.h>

#include "common/json.h"

struct mori_run;

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned int seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);

/*
 * At the start of a line, makes the function that follows take the product's calls of @name.
 * real_NAME() is the original.
 */
#define WRAP(name, type, ...)                                                                      \
	type real_##name(__VA_ARGS__) __asm__("__real_" #name);                                    \
	type wrap_##name(__VA_ARGS__) __asm__("__wrap_" #name);                                    \
	WRAP_LINKAGE type wrap_##name(__VA_ARGS__)
#ifndef WRAP_LINKAGE
#define WRAP_LINKAGE
#endif

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
_Noreturn void fuzz_fail(const char *file, int line, const char *condition);

/* Some input of a whole run must meet this, or the seeds no longer get past a header. */
#define GOAL(condition) fuzz_goal(#condition, condition)
void fuzz_goal(const char *text, bool met);

/** fuzz_file() - the path of a file in memory that holds these bytes, until the next call */
const char *fuzz_file(const void *data, size_t size);

/** fuzz_text() - the bytes as new text, which ends at the first NUL among them */
char *fuzz_text(const void *data, size_t size);

/* What is left of an input, or a part of it. */
struct fuzz_bytes {
	const uint8_t *at;
	size_t size;
};

#define FUZZ_PARTS "\n--\n"

/** fuzz_split() - take from @rest what comes before @separator, or all of it */
struct fuzz_bytes fuzz_split(struct fuzz_bytes *rest, const char *separator);

/*
 * The network is socket pairs, and every random byte is 'A'. These give the far ends, which stay
 * open until fuzz_hang_up(); -1 if there is no such thing.
 */
int fuzz_call(int listener); /* which counts in the order of their making */
int fuzz_dialled(void);	     /* the product's latest call, once */
void fuzz_send(int far, struct fuzz_bytes bytes);
void fuzz_hang_up(void);

/** fuzz_stream() - a new socket that gives @bytes and then ends */
int fuzz_stream(struct fuzz_bytes bytes);

/** fuzz_expect_call() - the product's next call or accept gets such a stream; up to four queue */
void fuzz_expect_call(struct fuzz_bytes bytes);

/** fuzz_hurry() - from now on this thread never sleeps in poll(), and the clock jumps instead */
void fuzz_hurry(void);
void fuzz_skip_time(int64_t nanoseconds);

/** fuzz_require_printable() - fail if @text could steer a terminal, or is not UTF-8 */
void fuzz_require_printable(const char *text);
void fuzz_require_json(const char *text);

/** fuzz_report() - judge @run by every rule, and print it in every format */
void fuzz_report(const struct mori_run *run);

/** fuzz_mutate_json() - change one value, or else some bytes, of the JSON or of one line of it */
size_t fuzz_mutate_json(uint8_t *data, size_t size, size_t room, unsigned int seed);

#endif
