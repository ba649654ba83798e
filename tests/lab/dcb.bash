# Netdevs that answer the kernel's DCB netlink by mlx5's or bnxt's rules, and described machines
# inside a guest. Loaded by lab.bash. NODE is a guest's name here, and $NODE a described machine.
# shellcheck shell=bash

# shellcheck source=tests/nodes/nodes.bash
source "$LAB_SOURCE/../nodes/nodes.bash"

# usage: lab_dcb NODE mlx5|bnxt|plain NETDEV... -- adds netdevs, as after the driver has loaded
# A "plain" one has no DCB, like a virtual function or a bond. All have ethtool's pause settings.
lab_dcb() {
	local names=("${@:3}")
	lab_dcb_control "$1" "${names[@]/#/$2 }"
}

# usage: lab_describe NODE VENDOR [VARIANT...] -- then: on NODE mori check --root "$NODE" --live
# Like `describe`, in a folder that host and guests both read and write, so `put` and `card` work
# at any time. Puts the machine's tools on the guest's PATH, and replaces the guest's DCB netdevs
# with the machine's. They have a lossless class unless the variant "unconfigured" is given.
lab_describe() {
	local netdev kind commands=(remove)
	NODES_DIR=$LAB_SHARE describe "${@:2}" || return
	for netdev in "$NODE"/sys/class/net/*; do
		[[ ${netdev##*/} != lo ]] || continue
		kind=plain
		if [[ -e $netdev/device && ! -e $netdev/device/physfn ]]; then
			case $(<"$netdev/device/vendor") in
			0x15b3) kind=mlx5 ;;
			0x14e4) kind=bnxt ;;
			esac
		fi
		commands+=("$kind ${netdev##*/}")
		[[ " $* " == *' unconfigured '* ]] || commands+=("configured ${netdev##*/}")
	done
	lab_dcb_control "$1" "${commands[@]}" || return
	# shellcheck disable=SC2016
	on "$1" sh -ec 'cd /usr/local/bin; rm -f nicctl niccli mlxconfig
		for tool in nicctl niccli mlxconfig; do [ ! -e "$0/$tool" ] || ln -s "$0/$tool"; done' \
		"$NODE/tools" </dev/null
}

# usage: lab_dcb_control NODE COMMAND... -- each COMMAND is one argument; all restart the counts
#   'refuse WHEN [NETDEV]'   the set gets EINVAL, in the status byte. On bnxt an add stays listed.
#   'ignore WHEN [NETDEV]'   the set reports success and changes nothing
#       WHEN is N (the Nth set from now, on NETDEV or on any), N+ (from the Nth on), or one of
#       ets, pfc, app-add, app-del, dcbx, pause. Each APP entry is one set. Faults add up.
#   behave                   removes the faults
#   reset                    also returns every netdev to its state at driver load
#   remove                   also removes every netdev
#   'configured NETDEV'      DSCP 26 on lossless priority 3, and 48 on 6
#   'firmware NETDEV'        firmware owns DCBX; what was set stays readable
#   'dcbx NETDEV 0x08', 'pfc-cap NETDEV 2' (bnxt has 1), 'ets-cap NETDEV 4' (both have 8)
#   'pauses NETDEV 5000'     the pause frames that ethtool's statistics show
#   'top NETDEV 400'         link modes up to that many Gb/s, a link at that speed, and RS FEC
#   'speed NETDEV 100', 'advertised NETDEV 100', 'partner NETDEV 200', 'lanes NETDEV 2'
#   'fec NETDEV off'         or rs, baser or llrs
#   'corrected NETDEV 4000', 'uncorrectable NETDEV 5'    bits, and blocks, a second
#   'delay NETDEV 9000'      each read of its module takes that many ms, and no signal ends it
#   'first-page NETDEV'      like an old ionic: only page 0, and from its start whatever the offset
# From 'configured' on, NETDEV may be "all". lab_heal undoes none of this.
lab_dcb_control() {
	local module=$LAB_SHARE/lab_dcb.ko built
	if [[ ! -e $module ]]; then
		built=$("$LAB_SOURCE/dcb/build") && cp "$built" "$module.$BASHPID" &&
			mv "$module.$BASHPID" "$module" || return
	fi
	# shellcheck disable=SC2016
	on "$1" sh -c '[ -e /proc/lab_dcb ] || insmod "$0" || exit
		for command; do
			echo "$command" >/proc/lab_dcb || { echo "lab_dcb refused: $command" >&2; exit 1; }
		done' "$module" "${@:2}" </dev/null
}

# usage: lab_module NODE NETDEV|all cmis|sff8636 [KEY=VALUE...] -- plugs in a module
# `tests/lab/dcb/module --help` lists the keys. As in a real one, a read clears its latched flags.
lab_module() {
	"$LAB_SOURCE/dcb/module" "${@:2}" |
		on "$1" dd of=/proc/lab_module bs=4096 iflag=fullblock conv=notrunc status=none
}

# usage: lab_dcb_sets NODE -- prints how many sets came since the last command, refused ones too
lab_dcb_sets() { on "$1" sed -n 's/^sets //p' /proc/lab_dcb </dev/null; }

# usage: lab_dcb_port NODE NETDEV -- prints what netlink does not show:
# "sets=2 flaps=1 map=0000000011... trust=dscp"; the map has the hardware's priority for each DSCP.
lab_dcb_port() { on "$1" sed -n "s/^$2 //p" /proc/lab_dcb </dev/null; }
