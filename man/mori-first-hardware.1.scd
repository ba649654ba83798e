mori-first-hardware(1)

# NAME

mori-first-hardware - try everything on new hardware, and leave an archive for a bug report

# SYNOPSIS

*mori first-hardware* [_option_...] [_peer_]

# DESCRIPTION

Runs mori's own commands, the simplest first: it reads this node, tests memory ordering and dispatch
between its GPUs, checks the fabric to _peer_, and runs the IO engine and dispatch across the two
nodes, on the proxy and, with mlx5 NICs, on IBGDA. It changes no setting. As root it reads more;
otherwise a vendor's tool that refuses is tried through *sudo -n*, as in *mori-check*(1). The nodes must be idle.

The _peer_ is reached by *ssh*, as in *mori-check*(1). Without one, RDMA runs among this node's own
NICs, for which the fabric must link different rails.

Each step is a process with a deadline, and ends in one of these ways:

*passed*, *failed*
	A step also fails if it took another transport than its own, or a slower path.

*recorded*
	It only gathers output, whatever its exit status.

*incomplete*
	It could not run, could not test its subject, passed its deadline, or depends on a step that did
	not pass. All other steps still run.

*skipped*
	It does not apply: there is no peer, no such tool, or no mlx5 NIC.

After Ctrl-C or SIGTERM, the archive has the steps so far.

# THE ARCHIVE

_README.txt_ and _summary.json_ list the steps, with their commands and outcomes. _STEP.log_ is a
step's output, and _STEP.json_ its report, snapshot or trace.

The files show host names, addresses, serial numbers, software versions, the names of processes that
use the devices, the MORI\_, NCCL\_ and HSA\_ settings, and the kernel's lines about GPUs, NICs and PCIe.
The command of *--remote-exec* is removed from all of them. So is the value, from 6 characters on, of
each variable whose name has TOKEN, SECRET, PASS, KEY, CREDENTIAL, AUTH or COOKIE in it, and the job's id.

# OPTIONS

*-o*, *--output* _file_
	The archive, a gzipped tar. The default is _mori-first-hardware-DATE-TIME.tar.gz_.

*--list*
	Run nothing, and list the steps.

*--only* _steps_, *--skip* _steps_
	Run only these, or leave them out: names or globs, with commas between them.

*--quick*
	Use small sizes and few rounds. That shows whether things start, and finds no rare fault.

*--device* gpu|cpu
	Where ranks and buffers are. With the default, *gpu*, no step passes on the CPU. The steps that are
	*mori check* use a GPU wherever there is one.

*--timeout* _seconds_
	Each step's deadline, in place of its own, which is from 60 to 3600.

*--remote-exec* _command_
	As in *mori-check*(1).

*--json*
	Print one object, with *archive* and *steps*. A step has *name*, *outcome*, *detail*, *seconds*
	and, if it ran, *command*.

# ENVIRONMENT

The steps get this shell's variables, so export those of *mori setup --env* first, and
*MORI_ENABLE_RAIL_ONLY=1* on a rail-only fabric. The files are gathered under *TMPDIR*.

# EXIT STATUS

1 if a step failed; otherwise 2 if a step was incomplete, none ran, or the archive could not be
written; otherwise 0. 64 is for wrong usage.

# EXAMPLES

```
mori first-hardware node2
mori first-hardware --quick -o results.tar.gz
mori first-hardware node2 --only 'ibgda-*'
```

# SEE ALSO

*mori*(1), *mori-check*(1), *mori-bench-ep*(1), *mori-bench-io*(1)
