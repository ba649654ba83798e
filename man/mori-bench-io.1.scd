mori-bench-io(1)

# NAME

mori-bench-io - measure and verify the IO engine's transfers

# SYNOPSIS

*mori bench-io* [_option_...] [_peer_]

# DESCRIPTION

*mori bench-io* moves batches of messages between this node, the initiator, and _peer_, the target.
It reaches _peer_ as *mori-check*(1) does. Without a _peer_, the target is a second process here.

The first line says which backend and memory were used. Latency is the time from submitting a batch
to the end of all of it. *Max BW* is the batch's bytes over the least latency, and *Avg BW* over the
mean. MB and GB are powers of 1000; the suffixes K, M and G in options are powers of 1024.

After the warm-up, the source gets a pattern that depends on position, and the destination its
bitwise inverse. After the timed batches, every message must hold the pattern, and the bytes between and
after them must be unchanged. GPU buffers, and those of *--own-memory*, begin inside a larger
allocation.

# OPTIONS

## What to move

*--op-type* *read*|*write*
	The default is *read*.

*--buffer-size* _bytes_, *--transfer-batch-size* _n_, *--iters* _n_
	The size of a message (32768), the messages in a batch (256), and the timed batches (128).

*--all*
	Sweep the size from *--sweep-start-size* (8) to *--sweep-max-size* (1M), adding *--sweep-step*,
	or doubling if that is 0, the default.

*--all-batch*
	Sweep the batch from 1 to 32768, doubling. With *--all*, for every size.

*--batch-contiguous*
	Leave no gap between messages, so that they merge. By default they are one byte apart.

*--enable-batch-transfer*, *--disable-batch-transfer*
	Submit a batch in one call, the default, or each message by itself before waiting for all.

*--enable-sess*, *--disable-sess*
	Submit through a session, the default, or name both buffers in every call.

## Memory

*--mem-type* *cpu*|*gpu*
	The default is *gpu* on a node that has one. *--initiator-mem-type* and *--target-mem-type* set
	it for one process.

*--own-memory*
	Register ordinary host memory, and not memory that the engine allocated.

*--src-gpu* _n_, *--dst-gpu* _n_, *--target-dev-offset* _n_
	The initiator's first GPU (0), and the target's, by number or counted from the initiator's. The
	target's default is 0 on a peer, and 1 on this node if there is a second GPU.

*--num-initiator-dev* _n_, *--num-target-dev* _n_
	Run _n_ pairs of buffers at once, each on the next GPU. The figures are for all together.

## The path

*--backend* *auto*|*rdma*|*xgmi*|*tcp*
	*xgmi* is the backend for one host, with GPU or host memory; it takes TCP where the kernel denies
	access to the other process. *auto* takes the first of *xgmi*, *rdma* and *tcp* that fits.

*--devices* _list_
	The NICs, as _a,b_ or _^a,b_. The default is *MORI_RDMA_DEVICES*, else those nearest to the GPUs.

*--num-qp-per-transfer* _n_, *--num-nics-per-transfer* _n_
	QPs between two NICs (4), and NICs to stripe over (one for GPU memory, and those of the
	NUMA node for host memory).

*--chunk-bytes* _bytes_, *--disable-chunking*
	The bytes sent on one QP before the next QP is used (256K), or as many as the NIC takes.

*--max-send-wr* _n_, *--max-msg-sge* _n_
	A QP's send queue depth (512), and the SGEs in one work request (4). 0 takes the default.

*--poll_cq_mode* *polling*|*event*
	Whether a waiting thread busy-polls the CQ (the default) or sleeps.

*--host* _address_, *--target-host* _address_
	Where each engine listens for its control connection and for TCP transfers. The default is
	loopback without a peer, else *MORI_SOCKET_IFNAME*, else the address by which the peer was reached.

*--timeout* _seconds_
	For reaching the target, each of its replies, and each batch (60).

## Reaching the peer

Under *srun* or *mpirun* on two nodes, the other rank is the peer, and rank 0 reports.

*--hosts* _file_
	Take the peer from a host file, which may list this node too.

*--remote-exec* _command_, *--listen*[=[_address_][:_port_]], *--token* _token_
	As in *mori-check*(1). *--listen* waits half an hour for one run.

## Output

*--json*
	Print one object. It has *verified*, *backend*, *method*, *nic_bytes*, *path_failures*, *fallback*
	(why a transfer took a slower path, or null), *error* if
	there was one, and *rows*. A row has *size*, *batch*, and the medians *gbytes_per_s* and *usec*.

*--log-level* _level_
	What the engines log: trace, debug, info, warning, error or critical.

# EXIT STATUS

*0* if every byte was right, *1* if any arrived wrong, *2* if the target was not reached or a transfer
failed, and *64* for wrong usage or an invalid variable.

# ENVIRONMENT

The engine's variables, listed in _docs/io.md_, override the options. The peer gets them too.

# EXAMPLES

```
mori bench-io node2 --op-type write --all
mori bench-io --backend tcp --buffer-size 1M --json
```

# SEE ALSO

*mori*(1), *mori-check*(1)
