/* Letters and receipts: flags and atomics, which the peer's proxy does after the data has landed.
 */
#include "kernels/shmem_args.h"
#include "runtime/proxy/state.h"

#define NUMBER_MASK 0xffff

struct delivery {
	struct mori_proxy_peer *peer;
	struct mori_letter letter;
};

static uint64_t seal_of(const struct mori_letter *letter, uint32_t label)
{
	const uint64_t parts[] = { label, letter->word, letter->value, letter->expected, 0 };
	uint64_t hash = 1;

	for (size_t i = 0; i < ARRAY_SIZE(parts); i++)
		hash = (hash ^ hash >> 32 ^ parts[i]) * UINT64_C(0x9e3779b97f4a7c15);
	return hash >> 32 << 32 | label;
}

/* Whether @slot holds a whole letter with @number, which counts from 1. */
static bool open_letter(const struct mori_letter *slot, uint64_t number, struct mori_letter *letter)
{
	letter->seal = __atomic_load_n(&slot->seal, __ATOMIC_ACQUIRE);
	if ((letter->seal >> 16 ^ number) & NUMBER_MASK)
		return false;
	letter->word = __atomic_load_n(&slot->word, __ATOMIC_RELAXED);
	letter->value = __atomic_load_n(&slot->value, __ATOMIC_RELAXED);
	letter->expected = __atomic_load_n(&slot->expected, __ATOMIC_RELAXED);
	return letter->seal == seal_of(letter, (uint32_t)letter->seal);
}

static bool post_letter(struct mori_proxy *proxy, struct mori_proxy_peer *peer, int lane,
			const struct mori_letter *letter, const struct mori_letter *slot)
{
	struct mori_net_write write = {
		.source = letter,
		.region = proxy->mail_region,
		.remote_address =
			peer->mailbox_address + ((const char *)slot - (const char *)peer->mailbox),
		.remote_key = peer->mailbox_key,
		.size = sizeof(*letter),
	};

	return mori_proxy_post(
		proxy, peer, lane, &write,
		(struct mori_chain){ MORI_NO_TICKET, .requests = 1,
				     .receipt = slot == &peer->mailbox->receipt_in });
}

bool mori_proxy_write_letter(struct mori_proxy *proxy, struct mori_proxy_peer *peer,
			     const struct mori_ring_command *command)
{
	uint32_t op = command->tag & 0xff, lanes = peer->used_lanes | 1;
	uint64_t index = peer->letters_sent % MORI_PROXY_LETTERS, number = peer->letters_sent + 1;
	struct mori_letter *letter = &peer->mailbox->out[index];

	if (peer->letters_sent - peer->letters_answered == MORI_PROXY_LETTERS ||
	    (op >= MORI_RING_ATOMIC && peer->reply_cell >= 0))
		return false;
	mori_each_bit(lane, lanes) {
		if (!peer->lanes[lane].room)
			return false;
	}
	*letter = (struct mori_letter){ command->remote, command->value, command->expected };
	letter->seal = seal_of(letter, (number & NUMBER_MASK) << 16 | lanes << 8 | op);
	mori_each_bit(lane, lanes) {
		if (!post_letter(proxy, peer, lane, letter, &peer->mailbox->in[lane][index]))
			return false;
	}
	peer->letter_tickets[index] = peer->first;
	peer->letters_sent = number;
	peer->used_lanes = 0;
	if (op >= MORI_RING_ATOMIC) {
		peer->reply_cell = command->tag >> 16 & 0xffff;
		peer->reply_letter = number;
	}
	return true;
}

int mori_proxy_read_receipt(struct mori_proxy *proxy, struct mori_proxy_peer *peer)
{
	struct mori_letter receipt;

	if (peer->letters_answered == peer->letters_sent ||
	    !open_letter(&peer->mailbox->receipt_in, 0, &receipt) ||
	    receipt.word <= peer->letters_answered || receipt.word > peer->letters_sent)
		return 0;
	peer->letters_answered = receipt.word;
	peer->moved = true;
	if (peer->reply_cell >= 0 && receipt.word >= peer->reply_letter) {
		__atomic_store_n(&proxy->ring->replies[peer->reply_cell], receipt.value,
				 __ATOMIC_RELAXED);
		peer->reply_cell = -1;
	}
	return 1;
}

static int write_receipt(struct mori_proxy *proxy, struct mori_proxy_peer *peer)
{
	struct mori_letter *receipt = &peer->mailbox->receipt_out;

	if (peer->letters_receipted == peer->letters_read || peer->receipt_in_flight ||
	    !peer->lanes[0].room)
		return 0;
	*receipt = (struct mori_letter){ peer->letters_read, peer->old_value };
	receipt->seal = seal_of(receipt, 0);
	peer->letters_receipted = peer->letters_read;
	peer->receipt_in_flight = true;
	return post_letter(proxy, peer, 0, receipt, &peer->mailbox->receipt_in);
}

/* The next letter, once it has come on every lane that carries a copy. */
static bool collect(struct mori_proxy_peer *peer, struct mori_letter *letter)
{
	uint64_t index = peer->letters_read % MORI_PROXY_LETTERS, number = peer->letters_read + 1;
	struct mori_letter copy;

	if (!open_letter(&peer->mailbox->in[0][index], number, letter))
		return false;
	mori_each_bit(lane, letter->seal >> 8 & 0xfe) {
		if (!open_letter(&peer->mailbox->in[lane][index], number, &copy))
			return false;
	}
	/* A lane may rest for so long that an old copy's number comes round again. */
	mori_each_bit(lane, letter->seal >> 8 & 0xfe) {
		__atomic_store_n(&peer->mailbox->in[lane][index].seal, 0, __ATOMIC_RELAXED);
	}
	peer->letters_read = number;
	return true;
}

static int deliver(struct mori_proxy *proxy, const struct delivery *delivery)
{
	const struct mori_letter *letter = &delivery->letter;
	uint32_t op = letter->seal & 0xff;
	int err;

	if (op < MORI_RING_FLUSH || op > MORI_RING_ATOMIC + MORI_OP_COMPARE_SWAP ||
	    !mori_proxy_in_heap(proxy, letter->word, sizeof(uint64_t)) ||
	    letter->word % sizeof(uint64_t)) {
		mori_proxy_lose(proxy, UINT64_C(1) << delivery->peer->rank,
				"it sent a command that is unknown or outside the heap");
		return 0;
	}
	if (op == MORI_RING_FLUSH)
		return 0;
	if (op == MORI_RING_SIGNAL)
		return mori_landing_set(proxy, letter->word, letter->value);
	err = mori_landing_settle(proxy);
	if (!err)
		err = proxy->config.atomic(proxy->config.context,
					   (uint64_t *)(proxy->config.heap + letter->word),
					   op - MORI_RING_ATOMIC, letter->value, letter->expected,
					   &proxy->ring->old_value);
	if (!err)
		delivery->peer->old_value = proxy->ring->old_value;
	return err;
}

int mori_proxy_read_letters(struct mori_proxy *proxy)
{
	struct delivery batch[MORI_PROXY_BATCH];
	int count = 0, receipts = 0, err = 0;
	int64_t stamp = mori_proxy_stamp(proxy);

	mori_each_bit(rank, proxy->alive) {
		while (count < MORI_PROXY_BATCH &&
		       collect(&proxy->peers[rank], &batch[count].letter))
			batch[count++].peer = &proxy->peers[rank];
	}
	if (count)
		err = mori_landing_flush(proxy);
	for (int i = 0; i < count && !err; i++)
		err = deliver(proxy, &batch[i]);
	if (count && !err)
		err = mori_landing_settle(proxy);
	if (count)
		mori_proxy_trace(proxy, MORI_TRACE_PROXY_FLUSH, stamp, -1, count);
	if (err)
		mori_proxy_lose(proxy, proxy->alive, mori_last_error());
	mori_each_bit(rank, proxy->alive) {
		receipts += write_receipt(proxy, &proxy->peers[rank]);
	}
	return count + receipts;
}
