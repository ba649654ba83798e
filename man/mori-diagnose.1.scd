mori-diagnose(1)

# NAME

mori-diagnose - tell why nodes are broken or slow, and what to do

# SYNOPSIS

*mori diagnose* [_option_...] [_peer_...]

# DESCRIPTION

*mori diagnose* reads a node's NICs, PCIe paths, GPUs, settings, counters and kernel log. It prints
each cause, most serious first, with its evidence, its symptoms and a fix; then an inventory, each
GPU's NIC, and the flags that *docker run* needs.

It sends no traffic, changes nothing and never runs its own advice. It needs no root, and names the
rules that root would add.

With peers, it reads them in parallel through ssh and compares them. A _peer_ is a host or a list such
as _node[01-64]_, as for *mori-check*(1). This node is judged too, unless it lacks the fabric NICs or
the GPUs of its peers. From three nodes on, nodes that are alike share one brief inventory.

# OPTIONS

## What to read

*--log* _file_
	Read _file_ in the kernel log's place: the output of *dmesg*, *dmesg -T* or *journalctl*, or
	the output of a job that uses NCCL, RCCL, UCX, NIXL, Mooncake, Gloo, perftest, DeepEP or MORI.
	For a job, it names the first cause with its host and NIC, and counts the errors that only follow
	from it. *-* is standard input. May be repeated, and goes with *--from*, where it applies to the
	snapshot's first node. It does not go with peers.

*--watch* _seconds_
	Read the NICs' counters before and after this time, print their rates, and name the NIC that
	stands out. All nodes are watched over the same interval. Ctrl-C ends the wait and still reports.

*--lldp*[=_seconds_]
	Where no *lldpd* knows a NIC's switch and port, listen for LLDP up to this long: 35 by default, since
	switches send every 30 seconds. It needs root, on peers too. Silence is no fault.

*--from* _snapshot_...
	Judge saved snapshots, or those in a folder, instead of this node. Several are compared.

*--baseline* _snapshot_
	Report the versions and settings that changed since _snapshot_.

*--devices* _list_
	The fabric NICs, by RDMA name, interface or PCI address: _a,b_ or, for all but some, _^a,b_.
	The default is *MORI_RDMA_DEVICES*, else the NICs nearest to the GPUs.

*--config* _file_
	The profile. The default is *MORI_QOS_CONFIG*, _~/.mori/mori.conf_ or _/etc/mori/mori.conf_.
	Its *SILENCE* takes patterns of rules to leave out, and *EXPECT_NICS* and *EXPECT_GPUS* the
	number of each.

*--root* _dir_
	Read the machine whose files are under _dir_. The running kernel is not asked, and only the
	vendor tools in _dir_/tools are run. With peers, every node must have _dir_.

*--live*
	With *--root*, use netlink, ethtool's statistics and the installed vendor tools.

*--timeout* _seconds_
	Exit 2 if reading the node takes longer, as when a driver hangs. The default is 120, and the
	times of *--watch* and *--lldp* are added. A peer that takes longer is named, and the others are reported.
	With *--listen*, it is the time to wait for the other node: 3600 by default.

## Peers

*--hosts* _file_
	Read the nodes in _file_ (or *-*), and only those. It may be an MPI host file.

*--remote-exec* _command_
	Put _command_ before the remote command, such as _docker exec -i NAME_ or _sudo -n_.

*--listen*[=[_address_][:_port_]]
	Where there is no ssh: wait for the other node, and print what to run there.

*--token* _token_
	Reach the peers at their *--listen*, not by ssh. The default is *MORI_TOKEN*.

*SSH_USER* is the user for a peer that names none.

## Rules

*--rules*
	List every rule with its reason, as text or with *--json*, and exit.

*--only* _pattern_, *--skip* _pattern_
	Judge only these rules, or leave them out. A pattern is a comma-separated list of rule names,
	families or globs.

*--require* _pattern_
	Exit 2 if one of these rules is unknown.

*--fail-on* _pattern_
	Take a warning of these rules for a failure.

*--strict*
	Exit 1 on a warning or an unknown too.

## Output

*--json*, *--format* text|json|prometheus|html|line
	The report's format.

*-o*, *--output* _file_
	Write the report to _file_, whole or not at all. Without *--format*, a name that ends in _.json_,
	_.html_ or _.prom_ chooses the format.

*--save* _file_
	Also save the facts as a snapshot. It has addresses, host names and the log lines that matched.
	Of the environment, it has only the values of known settings, and never *MORI\_TOKEN*.

# EXIT STATUS

As in *mori*(1).

# EXAMPLES

Give the kernel log without running *mori* as root:

	sudo dmesg | mori diagnose --log -

Find the NIC that holds back a job on 64 nodes:

	mori diagnose 'node[01-64]' --watch 10

Explain a failed job from all its ranks' logs:

	cat rank-\*.log | mori diagnose --log -

Judge a log from another machine, and nothing else:

	mori diagnose --log job.log --only kernel,runtime.log

# SEE ALSO

*mori*(1), *mori-check*(1), *mori-setup*(1)
