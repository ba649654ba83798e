/*
 * A thread may be stopped between reading the clock and making its call, and wake minutes later.
 * Restartable sequences close that gap: the kernel clears rseq_cs when it takes the CPU from a
 * thread outside the section that rseq_cs names, and restarts a thread that is inside it. The
 * section is a check of rseq_cs and the call itself.
 */
#include "runtime/base/expiry.h"

#include <errno.h>
#include <unistd.h>

#include "runtime/base/clock.h"

#if defined(__x86_64__) && __has_include(<sys/rseq.h>)
#include <sys/rseq.h>

#define TEXT(macro) TEXT_OF(macro)
#define TEXT_OF(value) #value
#define HIDDEN __attribute__((visibility("hidden")))

HIDDEN extern const struct rseq_cs mori_expiry_section;
HIDDEN long mori_expiry_call(long number, const long *arguments, volatile __u64 *rseq_cs);

/* clang-format off */
__asm__(".pushsection .text\n"
	"mori_expiry_call:\n"
	"	mov %rdi, %rax; mov %rdx, %rcx; mov %rsi, %r11\n"
	"	mov (%r11), %rdi; mov 8(%r11), %rsi; mov 16(%r11), %rdx\n"
	"	mov 24(%r11), %r10; mov 32(%r11), %r8; mov 40(%r11), %r9\n"
	"1:	cmpq $0, (%rcx)\n"
	"	je 3f\n"
	"	syscall\n"
	"2:	ret\n"
	"	.long " TEXT(RSEQ_SIG) "\n"
	"3:	mov $-" TEXT(ERESTART) ", %rax\n"
	"	ret\n"
	".section .data.rel.ro, \"aw\"\n"
	".balign 32\n"
	"mori_expiry_section: .quad 0, 1b, 2b - 1b, 3b\n"
	".popsection");
/* clang-format on */

long mori_syscall_before(int64_t expiry, long number, const long arguments[6])
{
	volatile __u64 *rseq_cs =
		&((struct rseq *)((char *)__builtin_thread_pointer() + __rseq_offset))->rseq_cs;
	long result;

	do {
		*rseq_cs = (uintptr_t)&mori_expiry_section;
		result = mori_raw_now() < expiry ? mori_expiry_call(number, arguments, rseq_cs)
						 : -ETIME;
	} while (result == -ERESTART);
	*rseq_cs = 0;
	if (result >= 0)
		return result;
	errno = (int)-result;
	return -1;
}
#else
long mori_syscall_before(int64_t expiry, long number, const long arguments[6])
{
	if (mori_raw_now() < expiry)
		return syscall(number, arguments[0], arguments[1], arguments[2], arguments[3],
			       arguments[4], arguments[5]);
	errno = ETIME;
	return -1;
}
#endif
