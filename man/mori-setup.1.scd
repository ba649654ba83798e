mori-setup(1)

# NAME

mori-setup - give the fabric NICs a lossless class and DCQCN, with a plan and an undo

# SYNOPSIS

*mori setup* [*--dry-run*] [*--persist*] [_option_...] [_peer_...]++
*mori setup* *--undo* [*--dry-run*] [*--force*] [[*--run* _id_] _peer_...]++
*source* $(*mori setup --path*)++
*eval* "$(*mori setup --env*)"

# DESCRIPTION

Reads the QoS and DCQCN of each ionic, bnxt and mlx5 fabric NIC, prints what the switch ports need
and what differs, and changes only that, without a prompt. It then reads everything back and judges
it with the rules of *mori-check*(1).

The previous state is written to a journal before the first change. A refusal, a setting that does
not read back, Ctrl-C or a lost terminal rolls back. After a *kill -9*, the next run first undoes
the unfinished one. Firmware is never reset; where that is needed, the command is printed.

Setup returns only when each port that it flapped or brought up is ACTIVE and has its GID again, after a
rollback or an undo too.

Without a profile (*mori.conf*(5)), a lossless class that the NICs already have is kept. With a profile,
the site's other lossless priorities and ACK purposes stay, or the run is refused. A user other
than root is switched to root through *sudo -n*.

With peers, the nodes that are named are set up through ssh, and no others: this node only if it is
among them. A _peer_ is a host or a list such as _node[01-64]_, as for *mori-check*(1). Each needs a root
login or *sudo -n*. All get this node's profile and one class. Nothing is changed unless every node has
been reached and accepts its plan. One node is changed first, and the first failure stops the run; nodes
that are done stay changed, and the command that undoes them is printed. Ctrl-C rolls back the nodes that
are being changed. A node whose connection is lost finishes by itself.

# OPTIONS

*--dry-run*
	Print the plan, and change nothing. Steps that flap a link or need a firmware reset are marked.

*--undo*
	Restore the state before the last run that changed something, with the boot unit and its profile.
	With no run left to undo, remove the boot unit. With peers, take back the last fleet run on them,
	on the nodes that it changed.

*--persist*
	Also install and enable _mori-setup.service_, which applies copies of the profile and of each
	NIC's QoS at each boot.
	Without systemd, the unit is printed and nothing is installed. A peer must have this build of
	*mori* installed.

*--env*
	Only print the exports for jobs: *MORI_RDMA_SL*, *MORI_RDMA_TC*, *NCCL_IB_TC* and *NCCL_IB_HCA*.
	A lossless *NCCL_IB_TC* stays. If the class is a guess, a note goes to stderr.

*--path*
	Print the path of a script for *source*, in bash or zsh, that applies and then exports. The
	other options given here go into the script; it takes no arguments itself. A failure is its
	status, and does not end the shell.

*--force*
	Go on although other processes use the NICs, lldpad is running, an mlx5's firmware negotiates
	its QoS, or an unfinished run cannot be undone. Also overwrite, for good, QoS that a bnxt may
	have and that cannot be read without *niccli*, and let *--persist* drop NICs from the boot unit.

*--wait* _seconds_
	Wait this long for the NICs to come up, then set up those that are there. This also replaces
	the 60 seconds for flapped links to return, and the 5 seconds for another run to end.

*--config* _file_
	The profile.

*--devices* _list_
	The fabric NICs, by RDMA name, interface or PCI address; *^*_list_ is all but those.

*--root* _dir_, *--live*
	Work on the machine whose files are under _dir_, with the tools in _dir_/tools. With *--live*,
	use netlink and the installed tools. With peers, every node must have _dir_.

*--json*
	Print one JSON object.

## Peers

*--hosts* _file_
	Take the nodes from _file_ (or *-*). It may be an MPI host file.

*--remote-exec* _command_
	Put _command_ before the remote command, such as _docker exec -i NAME_.

*--at-once* _n_
	Change at most _n_ nodes at a time: 16 by default. It is never more than have been done.

*--run* _id_
	With *--undo*, take back that fleet run, on the nodes whose last change it is.

# ENVIRONMENT

*MORI_QOS_CONFIG*, *MORI_RDMA_DEVICES*
	The defaults of *--config* and *--devices*.

*MORI_RDMA_TC*, *NCCL_IB_TC*
	Without a profile or a recorded class, these choose among the NICs' lossless DSCPs.

*MORI_TOOL_TIMEOUT*
	Seconds that a vendor's tool may take: 30 by default.

*SSH_USER*
	The user for a peer that names none. Peers take the other variables from this node.

# FILES

_/var/lib/mori/journal.json_, _pending.json_
	The state before the last run that changed something, and before an unfinished run. In a
	container, mount the host's _/var/lib/mori_.

_/var/lib/mori/fleet.json_
	The last fleet run that this node was in, and how it ended here.

_/var/lib/mori/class_
	The SL and TC that mori's runtime uses when the variables are unset.

_/var/lib/mori/flaps.json_
	The links that setup flapped in this boot, which *mori check* does not blame on cables.

_/var/lib/mori/boot.conf_, _boot.json_, _/etc/systemd/system/mori-setup.service_
	Written by *--persist*.

# EXIT STATUS

*0*
	Done, and no rule failed.

*1*
	Refused, rolled back, a port did not return, or a rule fails afterwards. With peers, on any node.

*2*
	A NIC or a part of its settings could not be read, and was left out; the rest was applied.
	Or the journal could not be read, or an undo could not restore QoS that *--force* overwrote.
	Or a peer was not reached, and nothing was changed.

*64*
	Wrong usage, or a bad profile. Nothing was done.

# SEE ALSO

*mori*(1), *mori-check*(1), *mori.conf*(5)
