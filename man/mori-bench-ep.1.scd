mori-bench-ep(1)

# NAME

mori-bench-ep - check and time expert-parallel dispatch and combine

# SYNOPSIS

*mori bench-ep* [_OPTION_...] [_PEER_...]

# DESCRIPTION

Runs libmori's dispatch and combine on this machine, compares every row and every sum with a
reference, and times both. The reference is worked out from a seed, and each rank's experts give
different results, so a row from the wrong rank is found.

With no options it uses a rank for each GPU, 8 ranks on a lone GPU, or 2 ranks on the CPU. It never
falls back to the CPU on a machine whose GPU cannot be used. Under torchrun, mpirun or srun it joins
the launcher's ranks; otherwise it starts its own. It prints the memory it needs before it starts.

With _PEER_..., it starts ranks on this node and on each peer, which it reaches in parallel and as
*mori-check*(1) does. Each node gets a rank for each GPU, or 2 on the CPU, and this shell's MORI\_
variables. A rank's errors are printed after its node's name. A node that sends no keepalive for
*--timeout* (at least 10 seconds) is lost. Tokens cross over RDMA, or over TCP if no
node has an RDMA NIC. Set *MORI_ENABLE_RAIL_ONLY=1* where only NICs of the same rail are linked.

# OPTIONS

*--hosts* _FILE_
	Run on the nodes in _FILE_, and on this node only if it is listed.

*--remote-exec* _COMMAND_, *--listen*[=_ADDRESS_], *--token* _TOKEN_
	Other ways to reach a peer, as in *mori-check*(1).

*--gpu-per-node* _N_
	Ranks per node. With no peer, this machine emulates nodes of _N_ ranks, which reach each
	other only through the network.

*--mode* auto|throughput|latency
	Between nodes, *throughput* sends rows in chunks, which are read while more arrive.
	*latency* sends one flag after the whole batch. *auto* takes *latency* for up to 256 tokens.

*--path* auto|relay|direct
	How a token reaches another node: once, through that node's rank on the same rail, or once
	for each rank. *auto* takes *relay*. With *--mask-late-ranks* it takes *direct*, unless the
	job is rail-only or that would add more than 2 GiB of heap.

*--cmd* bench|sweep|stress|overlap|trace|plan
	*bench* times one size. *sweep* times 1, 2, 4 ... tokens. *stress* checks round after round of
	new data with no barrier: ranks have different numbers of tokens, some none, some slots are
	empty, and one rank is slow. *overlap* measures how much of a split call hides behind other
	work: a delay as long as the call runs after both halves, and then between them, and the time
	saved is given as a share of the call (*overlap* in JSON). The run with the delay after
	both halves counts as at most twice the call. *trace* is the workload of *mori-trace*(1).
	*plan* prints the memory that a rank would need, and runs nothing.

*--trace-file* _FILE_
	What *--cmd trace* writes (mori-trace.json).

*--world-size* _N_
	The number of ranks, up to 1024.

*--device* auto|cpu|gpu
	Where the ranks run.

*--launch* auto|processes|threads
	A process for each rank, or all ranks in one process on the first device. *auto* takes
	threads when there are fewer GPUs than ranks.

*--max-tokens* _N_
	Tokens per rank. The default is 4096, or 1024 on the CPU, halved until it fits.

*--hidden-dim* _N_
	Elements in a token (7168).

*--num-experts-per-rank* _N_, *--num-experts-per-token* _N_
	Experts on each rank (256 in all), and top-k (8).

*--routing* random|round_robin|remote_round_robin|spread|all_to_one|repeating
	How tokens choose experts. *spread* puts each slot on another rank. With *repeating*, a token
	often names an expert more than once.

*--dtype* _TYPE_, *--combine-dtype* _TYPE_
	f32, bf16 (default), fp16, fp8_e4m3, fp8_e4m3_fnuz, or for dispatch fp4. Combine has the type
	of dispatch, or bf16 after fp8 and fp4.

*--dispatch-quant* none|fp8_blockwise|mxfp8|mxfp4
	Give dispatch bf16 rows to quantise. *fp8_blockwise* has a scale for every 128 elements and
	the others for every 32, and *--hidden-dim* is a multiple of that. The fp8 format is that of
	*--dtype*, else fnuz on AMD GPUs.

*--scale-format* f32|pow2|e8m0
	The scales of *fp8_blockwise*: any fp32 (default), a power of two in fp32, or its exponent in
	one byte. *mxfp8* and *mxfp4* always have *e8m0*.

*--quant-type* none|fp8_direct_cast|fp8_blockwise|fp4_blockwise
	Send combine's bf16 rows as fp8 or fp4. The fp8 format is as for *--dispatch-quant*.

*--zero-copy* 0|1
	Combine from the registered buffer, or from an external one. The default is 1, or 0 with a
	*--quant-type*.

*--scale-dim* _N_, *--scale-type-size* _N_
	Scales for each token (32), and bytes in each (4). *--dispatch-quant* makes its own instead.

*--layout* flat|expert|padded
	*flat* (default) has a row for each token that names any of a rank's experts. The others
	have a row for each token and expert, and combine applies the weights. *expert* packs the
	experts one after the other, and *padded* gives each the same room.

*--expert-alignment* _N_, *--expert-rows* _N_
	In the *expert* layout, each expert starts at a multiple of _N_ rows (1). In the *padded*
	layout, each has room for _N_ rows (default: for every rank's tokens).

*--scale-layout* rows|columns
	Received scales lie row by row (default), or as a column for each word of 4 bytes.

*--max-recv-total-tokens* _N_
	Room for received rows. Receiving more is an error.

*--local-expert-count*, *--combine-weights*, *--split*
	Also count tokens by expert; also combine the weights; make each call in two halves.

*--dispatch-block-num* _N_, *--dispatch-warp-per-block* _N_, *--combine-block-num* _N_, *--combine-warp-per-block* _N_
	The size of each rank's launch.

*--warmup* _N_, *--iters* _N_, *--graph-replay-iters* _N_
	Rounds that are not counted (1), rounds (10; 100 in stress; 5 in trace), and the graph replays
	averaged in each round (10, or 3 on the CPU).

*--graph* 0|1
	Replay captured graphs (default), or launch each call.

*--flush-cache* 0|1
	Overwrite the cache before each timed call. It is the default on a GPU.

*--verify* 0|1
	Check the data (default). Stress always does.

*--mask-late-ranks*
	Check and time a handle that would carry on without a late rank. The reference expects every
	rank, so a masked rank shows as wrong data.

*--slow-rank* _N_
	Inject a delay on this rank. The default is the last rank in stress, and none in trace.

*--seed* _N_
	The seed of the data and the routing (123).

*--timeout* _SECONDS_
	How long a rank waits for another. The default is *MORI_SHMEM_TIMEOUT*, else 100.

*--json*
	Print one JSON object.

# OUTPUT

Times are from the device's events, in microseconds: the median of the rounds, and their range.
*both* is a dispatch and a combine in an unbroken series of such pairs, with no cache flush between them.

*GB/s a rank* is the rows that a rank receives, its own among them, times the bytes in a row, over
the time. Ids, weights and scales travel too, and are not counted.

*Floor* is the time in which a plain copy, timed in the same run, reads and writes as many bytes as
the rows that are sent and received. A row that dispatch quantises is read as bf16. When ranks share
a device the figures are memory-bound, and say nothing of any link.
*Launch a rank* is the same work with a launch and a stream for each rank.

With several nodes, a second table has what a rank moves. *Network MB* is what the proxies counted
as sent to other nodes, with ids, weights and scales, and *Network rows* is how many tokens the
routing says must cross. *In-node MB* is the rows that pass between two ranks of a node. Each rate is
over the whole call's time. In JSON they are each phase's _network_ and _in\_node_, and the top
level's _network_ describes the nodes. Its _posed_ is true for emulated nodes, its _path_ is
the one that was taken, its _transport_ is _rdma_ or _tcp_ through the proxy, or _ibgda_, and its
_proxy\_commands_ counts rank 0's.

The JSON has _verified_, _wrong_, _error_, _device_, _bound\_by_, _config_, _heap\_bytes_,
_copy\_gbytes\_per\_s_, and _rows_ with an entry for each size. _dispatch_ and _combine_ are those of
the largest size, each with _usec_, _usec\_min_, _usec\_max_, _gbytes\_per\_s_, _floor\_usec_,
_floor\_fraction_ and _launch\_per\_rank_; they are null in stress.

# EXIT STATUS

0 if the run finished and no data was wrong, 1 if data was wrong, 2 if it could not finish, and 64
for wrong usage.

# EXAMPLES

```
mori bench-ep --dtype fp8_e4m3_fnuz --max-tokens 128
mori bench-ep --dispatch-quant mxfp8 --layout expert --expert-alignment 128
mori bench-ep --cmd stress --max-tokens 64 --iters 1000
mori bench-ep node2 node3 --max-tokens 128
mpirun -n 8 mori bench-ep --json
```

# SEE ALSO

*mori*(1), *mori-bench-io*(1), *mori-check*(1), *mori-trace*(1)
