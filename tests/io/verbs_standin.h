/*
 * libibverbs for NICs in this process that hold their user to every limit, on a described PCI tree.
 * Work moves when its completion queue is polled.
 */
#ifndef MORI_TESTS_IO_VERBS_STANDIN_H
#define MORI_TESTS_IO_VERBS_STANDIN_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define STANDIN_NICS 4
#define STANDIN_DEPTH 16
#define STANDIN_PIECES 2
#define STANDIN_MESSAGE (96 << 10)
#define STANDIN_CQ_DEPTH 256
#define STANDIN_GPU "0000:a0:00.0"
#define STANDIN_GPU_NIC 2 /* shares a PCIe switch with the GPU */

/* Set by tests; zero is a healthy machine. */
extern struct standin {
	uint64_t advertised_mr_size, true_mr_size;
	int refused_access, advertised_depth;
	bool no_peer_memory, no_dmabuf, no_export, nothing_registers, rail_only;
	char *gpu_start, *gpu_end; /* the allocation that counts as the GPU's */
	/* For the stand-in of HIP, whose dma-bufs are files of the bytes themselves. */
	bool (*is_on_gpu)(void *pointer);
	void (*attach_dmabuf)(int fd);
	uint64_t page_table_entries; /* of each NIC, as on ionic; 0 for no limit */
	bool relaxed_lags; /* there, relaxed writes show after a strict write and then a read */
	bool fork_unsafe, fork_init_is_late; /* as before Linux 5.12 */
	atomic_int cut, mute; /* bits of NICs whose work exhausts its retries, or never ends */
	atomic_int cut_after, cut_nic; /* so many more requests, after which that NIC is cut */
	atomic_uint mute_below;	       /* the work of the first so many queue pairs never ends */

	/* Counted here. */
	atomic_int violations, mrs, dmabuf_mrs, requests, signalled, doorbells;
	atomic_int queues_used, pkey_index;
	atomic_uint queues_made;
	_Atomic uint64_t pages[STANDIN_NICS];
} standin;

void standin_reset(void);

/* Every opening of the NIC gets a fatal event. */
void standin_break(int nic);

/* The fabric delivers what destroyed queue pairs had left in it; returns how many requests. */
int standin_deliver_late(void);

#endif
