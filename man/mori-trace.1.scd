mori-trace(1)

# NAME

mori-trace - trace dispatch and combine for Perfetto, and name the slow rank

# SYNOPSIS

*mori trace* [*-o* _FILE_] [*--json*] [_BENCH-EP'S OPTIONS_] [_PEER_...]

*mori trace* *--summary* _FILE_ [*--json*]

# DESCRIPTION

Runs a few rounds of dispatch and combine with tracing on, checks their data, and writes one file of
Trace Event JSON for all ranks, on one time base. It then prints the time in each phase, a matrix of
who waited for whom, and the slow rank with its node, GPU and NIC, if one stands out.

The nodes, the ranks, the device and the sizes are chosen as in *mori-bench-ep*(1), with the same
options except *--cmd* and *--trace-file*. *--iters* is the number of traced rounds (5), and
*--slow-rank* delays one rank before each round. The first node writes the file, so a *--hosts* file
must start with _localhost_.

To trace an application, set *MORI_TRACE_FILE* on every rank, and give the file to *--summary*.

# OPTIONS

*-o*, *--output* _FILE_
	Where rank 0 writes the trace (mori-trace.json). An old file is replaced only by a complete trace.

*--summary* _FILE_
	Run nothing, and sum up this file. It may have up to 16 GiB, 1024 processes and 2048 phases.

*--json*
	Print the summary as one object, with *schema*, *file*, *events*, *usec*, *clock_error_usec*,
	*unpaired*, *overwritten*, *waves_left_out*, *phases*, *ranks* and *slow_rank*, which is null
	if none stands out.

# ENVIRONMENT

*MORI_TRACE_FILE*
	Makes libmori trace from the start, and write this file at the end.

*MORI_TRACE_EVENTS*
	The events that each wave keeps (1024). Older events are overwritten, and counted.

# EXIT STATUS

0 if the summary was printed, whether or not a rank is slow; 1 if data arrived wrong; 2 if the run
did not finish, or the file could not be written or read; 64 for wrong usage.

# EXAMPLES

```
mori trace -o decode.json --max-tokens 128 --iters 20
mori trace --slow-rank 1
MORI_TRACE_FILE=job.json torchrun --nproc-per-node 8 serve.py
mori trace --summary job.json
```

# SEE ALSO

*mori*(1), *mori-bench-ep*(1)
