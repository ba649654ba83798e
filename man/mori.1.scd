mori(1)

# NAME

mori - bring up GPU nodes for RDMA, and prove that they work

# SYNOPSIS

*mori* _command_ [_option_...]

*mori* *--help* | *--version*

# DESCRIPTION

Every command takes *--help* (or *-h*) and *--json*.
Results go to standard output; progress and logs go to standard error. Colour and progress appear
only on a terminal.

# COMMANDS

*mori-check*(1)
	Tell whether RDMA traffic will work here and to a peer, and if not, why.

*mori-diagnose*(1)
	Tell why this node is broken or slow, and what to do.

*mori-setup*(1)
	Give the fabric NICs a lossless class and DCQCN. *mori.conf*(5) describes a site's profile.

*mori-bench-ep*(1)
	Check and time expert-parallel dispatch and combine.

*mori-bench-io*(1)
	Measure and verify the IO engine's transfers.

*mori-trace*(1)
	Trace dispatch and combine for Perfetto, and name the slow rank.

*mori-first-hardware*(1)
	Try everything on new hardware, and leave an archive for a bug report.

# EXIT STATUS

*0*
	Done, and nothing failed.

*1*
	A finding failed, data arrived wrong, or a change was refused.

*2*
	The job could not be done: a peer was not reached, a deadline passed, or a file could not be
	read or written. A failure that was found outranks this.

*64*
	Wrong usage or invalid configuration. Nothing was done.

# ENVIRONMENT

*NO_COLOR*
	Turns colour off.

*MORI_GLOBAL_LOG_LEVEL*
	What the runtime logs: trace, debug, info, warn, error or critical.
