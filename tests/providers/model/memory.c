/* Other processes' memory: the NIC's DMA, and the MRs that allow it. */
#include <inttypes.h>
#include <sys/uio.h>

#include "model.h"

#define GPU_DEADLINE (20 * SECOND)
#define HUGE_PAGE (2 << 20)
#define WRITES (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)
#define KNOWN_ACCESS                                                                               \
	(WRITES | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_MW_BIND | IBV_ACCESS_HUGETLB |               \
	 IBV_ACCESS_OPTIONAL_RANGE)

static bool copy_host(pid_t pid, uint64_t address, void *data, size_t size, bool write)
{
	struct iovec local = { data, size }, remote = { (void *)(uintptr_t)address, size };

	return (write ? process_vm_writev : process_vm_readv)(pid, &local, 1, &remote, 1, 0) ==
	       (ssize_t)size;
}

bool is_alive(const struct context *context)
{
	char byte;

	return copy_host(context->pid, 0, &byte, 1, false) || errno != ESRCH;
}

static bool copy_gpu(const struct context *context, uint64_t address, void *data, size_t size,
		     bool write)
{
	uint32_t state = write ? MAILBOX_WRITE : MAILBOX_READ;
	struct mailbox *mailbox = context->mailbox;
	int64_t deadline = now_ns() + GPU_DEADLINE;

	if (!mailbox || mailbox->state != MAILBOX_IDLE)
		return false;
	mailbox->address = address;
	mailbox->size = size;
	if (write)
		memcpy(mailbox->data, data, size);
	mailbox_set(mailbox, state);
	for (mailbox_wait(mailbox, state); mailbox->state == state; mailbox_wait(mailbox, state)) {
		if (!is_alive(context))
			return false;
		if (now_ns() > deadline)
			return reject(context, false, "a copy of the GPU's memory does not end");
	}
	if (!write)
		memcpy(data, mailbox->data, size);
	return !mailbox->err;
}

bool read_memory(const struct context *context, uint64_t address, void *data, size_t size)
{
	return copy_host(context->pid, address, data, size, false) ||
	       copy_gpu(context, address, data, size, false);
}

bool write_memory(const struct context *context, uint64_t address, const void *data, size_t size)
{
	return copy_host(context->pid, address, (void *)data, size, true) ||
	       copy_gpu(context, address, (void *)data, size, true);
}

/*
 * Pages are not touched, so a large heap stays cheap. Hence a mapping counts as huge if it could
 * get huge pages when it is pinned.
 */
bool can_pin(const struct context *context, uint64_t start, uint64_t length, bool writable,
	     uint64_t *page_size)
{
	uint64_t next = start, first = 0, last = 0, low, high, kilobytes, smallest = UINT64_MAX;
	uint64_t own_page = PAGE;
	char line[512], rights[5];
	FILE *maps;

	snprintf(line, sizeof(line), "/proc/%d/%s", context->pid, page_size ? "smaps" : "maps");
	maps = fopen(line, "re");
	while (maps && fgets(line, sizeof(line), maps)) {
		if (sscanf(line, "%" SCNx64 "-%" SCNx64 " %4s", &low, &high, rights) == 3) {
			if (last)
				smallest = MIN(smallest, own_page);
			first = last = 0;
			own_page = PAGE;
			if (high <= next)
				continue;
			if (next - start >= length || low > next || rights[0] != 'r' ||
			    (writable && rights[1] != 'w'))
				break;
			first = low;
			last = next = high;
		} else if (sscanf(line, "KernelPageSize: %" SCNu64, &kilobytes) == 1) {
			own_page = kilobytes << 10;
		} else if (sscanf(line, "THPeligible: %" SCNu64, &kilobytes) == 1 && kilobytes &&
			   roundup(first, HUGE_PAGE) <= MAX(start, first) &&
			   last / HUGE_PAGE * HUGE_PAGE >= MIN(start + length, last)) {
			own_page = HUGE_PAGE;
		}
	}
	if (maps)
		fclose(maps);
	if (page_size)
		*page_size = last ? MIN(smallest, own_page) : smallest;
	return next - start >= length;
}

static bool is_gpu_memory(const struct context *context, uint64_t start, uint64_t length)
{
	char byte;

	return copy_gpu(context, start, &byte, 1, false) &&
	       copy_gpu(context, start + length - 1, &byte, 1, false);
}

int register_mr(struct context *context, const struct ib_uverbs_reg_mr *in, bool dmabuf,
		struct ib_uverbs_reg_mr_resp *out)
{
	const char *call = dmabuf ? "ibv_reg_dmabuf_mr" : "ibv_reg_mr";
	struct object *pd = find_object(context, PD, in->pd_handle);
	uint64_t page = PAGE, entries, table = model.card.page_entries;
	uint32_t access = in->access_flags;
	struct nic *nic = context->nic;
	struct mr *mr;

	if (!pd || !in->length || in->start + in->length < in->start ||
	    (in->start ^ in->hca_va) % PAGE)
		return reject(context, EINVAL, "%s: the PD or the range is wrong", call);
	if (access & ~KNOWN_ACCESS)
		return reject(context, EOPNOTSUPP, "%s: access %#x is not modelled", call, access);
	if ((access & WRITES) && !(access & IBV_ACCESS_LOCAL_WRITE))
		return reject(context, EINVAL, "%s: remote writes need local write access", call);
	if (in->length > model.card.limits.max_mr_size)
		return reject(context, EINVAL, "%s: %llu bytes, and the limit is %llu", call,
			      in->length, model.card.limits.max_mr_size);
	if (!can_pin(context, in->start, in->length, access & WRITES, table ? &page : NULL)) {
		if ((model.no_peer_memory && !dmabuf) ||
		    !is_gpu_memory(context, in->start, in->length))
			return reject(context, EFAULT, "%s: the memory cannot be pinned", call);
		page = HUGE_PAGE;
	}
	entries = (in->start + in->length - 1) / page - in->start / page + 1;
	/* A region within one page needs no table. */
	entries = entries > 1 ? entries : 0;
	if (table && nic->page_entries + entries > table)
		return reject(context, EINVAL,
			      "%s: it needs %" PRIu64 " entries of the page table, and %" PRIu64
			      " are free",
			      call, entries, table - nic->page_entries);
	mr = create_object(context, MR, sizeof(*mr));
	if (!mr)
		return ENOMEM;
	*mr = (struct mr){ mr->object,
			   pd,
			   in->start,
			   in->length,
			   in->hca_va,
			   entries,
			   mr->object.id << 8 | 0x5a,
			   access };
	pd->users++;
	nic->page_entries += entries;
	*out = (struct ib_uverbs_reg_mr_resp){ mr->object.id, mr->key, mr->key };
	return 0;
}

const char *translate(const struct qp *qp, uint32_t key, uint32_t access, uint64_t length,
		      uint64_t *address)
{
	const struct mr *mr = find_object(NULL, MR, key >> 8);
	uint64_t offset;

	if (!mr || mr->key != key)
		return "no MR has the key";
	if (mr->pd != qp->pd)
		return "the MR is in another PD";
	if (access & ~mr->access)
		return "the MR does not allow the access";
	offset = *address - mr->iova;
	if (*address < mr->iova || offset > mr->length || length > mr->length - offset)
		return "the range is outside the MR";
	*address = mr->start + offset;
	return NULL;
}
