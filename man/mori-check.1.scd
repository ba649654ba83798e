mori-check(1)

# NAME

mori-check - tell whether RDMA traffic will work on a node and to its peers, and if not, why

# SYNOPSIS

*mori check* [_option_...] [_peer_...]

# DESCRIPTION

*mori check* judges this node and each _peer_, sends verified traffic between their NICs, and names
the NIC that is at fault. It changes no setting.

. Devices, firmware and drivers.
. QoS.
. DCQCN.
. Bandwidth between this node's NICs, for every ordered pair.
. Bandwidth to the peer: every pair for reachability, then each rail alone for its figure;
  then the same from GPU memory.
. Latency to the peer: the median half round trip of each rail.
. Each GPU's memory bandwidth, and its copies to the host and the other GPUs. Then a small job on
  the real runtime: a test of memory ordering, dispatch and combine, and a transfer.

Without a peer, steps 5 and 6 are skipped. A _peer_ is anything that *ssh*(1) takes as a
destination, and needs no daemon: *mori* is started there, and is copied there first if it is absent
or built from other sources. The peer *localhost* needs no ssh.

A _peer_ may be a range, such as 'node[01-64]'. Among several, this node takes part unless it lacks
their fabric NICs or GPUs. Under *srun* or *mpirun* with no _peer_, the ranks' nodes are checked, and
rank 0 reports.

# OPTIONS

## What to check

*--devices* _list_
	The fabric NICs, by RDMA name, interface or PCI address: _a,b_ or, for all but some, _^a,b_.
	The default is *MORI_RDMA_DEVICES*, else the NICs nearest to the GPUs. A peer that knows none
	of the names chooses its own.

*--hosts* _file_
	Check the nodes in _file_ (or *-*), and only those. It may be an MPI host file.

*--scope* job|node
	*node* is for a scheduler: it leaves out the calling process's limits and variables and the
	counters that run since boot, and prints one line. With *--passive* it ends within 5 seconds, unless
	*MORI_TOOL_TIMEOUT* is over 3.

*--passive*
	Read the nodes, and send no probes.

*--lldp*[=_seconds_]
	Listen for up to _seconds_ (35 by default, and 70 at most) for the LLDP frames that name each NIC's switch and
	port, unless *lldpd* knows them. It needs CAP_NET_RAW.

*--config* _file_
	The profile. The default is *MORI_QOS_CONFIG*, _~/.mori/mori.conf_ or _/etc/mori/mori.conf_.

*--root* _dir_
	Read the machine whose files are under _dir_. No traffic is sent, the running kernel is not
	asked, and only the vendor tools in _dir_/tools are run.

*--live*
	With *--root*, use netlink and the installed vendor tools.

*--from* _snapshot_...
	Judge saved snapshots instead of this node. A folder stands for its files that end in _.json_.
	Several are judged as one cluster.

## Probes

*--transport* auto|verbs|tcp
	*auto* is verbs, and never falls back to TCP.

*--engine* native|perftest
	*perftest* runs the same mesh with *ib_write_bw* and *ib_write_lat*, which do not compare bytes.

*--no-gpu-mem*
	Do not repeat step 5 from GPU memory.

*--full*
	Among many nodes, probe every pair, and not three partners for each.

*--incast*
	Also send from many NICs to one, and judge from the counters whether packets kept their priority and
	whether any were dropped.

*--soak* _duration_
	Then load all rails and GPUs at once with verified traffic, for 1 s to 7 days: _90s_, _10m_ or _1h30m_.
	The report says what flapped, slowed, throttled, overheated or gained errors, and when. Ctrl-C,
	SIGTERM or a lost terminal gives the report so far, with the status 2 unless something has failed.

*--rccl*
	Also run a verified all-reduce and all-to-all in RCCL or NCCL on each pair of nodes, with the
	*NCCL_* and *RCCL_* variables that are set here. It reports the bus bandwidth, and fails if the
	library fell back to sockets.

*--min-bw* _gbps_
	Fail a rail below this. The default is 75% of what its port and PCIe link allow.

*--max-lat* _us_
	Fail a rail above this. By default, a rail above 10 us gets a warning.

*--force*
	Time the probes and load the GPUs although other processes are using the NICs or GPUs.

*--timeout* _seconds_
	The deadline for the whole run: 300 by default and 1 more for every four hosts, and 3600
	with perftest, *--full* or *--listen*. The times of *--soak* and *--lldp* are added to it.

Reading a module's light and temperature needs CAP_NET_ADMIN. Software devices and TCP get figures, but a speed verdict only with *--min-bw* or *--max-lat*.

## Reaching the peer

*--remote-exec* _command_
	Put _command_ before the remote command, such as 'docker exec -i NAME'. The peer's shell reads it.

*--listen*[=[_address_][:_port_]]
	For a peer without ssh: wait for one check, and print the command to run on the other node. The
	default is port 18520 on every address.

*--token* _token_
	Reach each _peer_, given as _host_[:_port_], at its *--listen* instead of by ssh.

## Verdict and output

*--only* _pattern_, *--skip* _pattern_
	Judge only these rules, or leave them out. A pattern is a comma-separated list of rule names,
	families or globs.

*--require* _pattern_
	Exit 2 if one of these rules is unknown.

*--fail-on* _pattern_
	Take a warning of these rules for a failure. They are judged under *--scope node* too. It adds to
	the profile's *FAIL_ON*.

*--strict*
	Exit 1 on a warning or an unknown too.

*--json*, *--format* text|json|prometheus|html|line
	The report's format.

*-o*, *--output* _file_
	Write the report to _file_, whole or not at all. Without *--format*, a name that ends in _.json_,
	_.html_ or _.prom_ chooses the format.

*--save* _file_
	Also save the facts and figures as a snapshot.

*--baseline* _snapshot_
	Report the versions and settings that changed since _snapshot_ (or a folder of them), links that
	went down, and rails that lost over 10%.

# ENVIRONMENT

*MORI_RDMA_DEVICES*, *MORI_RDMA_SL*, *MORI_RDMA_TC*, *MORI_IB_GID_INDEX*, *MORI_IB_PKEY_INDEX*, *MORI_IB_PATH_MTU*
	Used by the probes as a job would use them. The values here apply to the peers too.

*MORI_SOCKET_IFNAME*
	The interface for *--transport tcp*, unless *--devices* names some.

*NCCL_IB_HCA*, *NCCL_IB_GID_INDEX*, *NCCL_SOCKET_IFNAME*, *GLOO_SOCKET_IFNAME*, *HIP_VISIBLE_DEVICES*, ...
	Judged as their libraries would read them. Those that name interfaces or GPUs are read on each node.

*MORI_PERFTEST_PREFIX*
	Where this node's perftest is installed, if not on *PATH*; _~/.local/mori-perftest_ by default.

*SSH_USER*
	The user on a _peer_ that names none.

*MORI_TOKEN*
	The token for *--listen* and for a launcher's ranks, and the default of *--token*.

*MORI_TOOL_TIMEOUT*
	Seconds to wait for the vendors' tools; 30 by default.

*MASTER_ADDR*
	Rank 0's host, where the launcher or this build of mori lacks PMIx.

# EXIT STATUS

As in *mori*(1).

# EXAMPLES

```
mori check 192.0.2.7
mori check 'node[01-64]' -o report.html
mori check node2 --remote-exec 'docker exec -i vllm'
mori check --passive --scope node
mori check --from fleet/*.json
```

# SEE ALSO

*mori*(1), *mori-diagnose*(1), *mori-setup*(1)
