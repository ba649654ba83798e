# A real lldpd for each leaf switch, and one for a node. They run only in guests. Loaded by lab.bash.
# lab_heal undoes none of this.
# shellcheck shell=bash disable=SC2016 # the scripts are for the guest's shell

# usage: lab_lldpd_install -- once, before the others: puts lldpd, lldpcli and lldpctl in every guest
lab_lldpd_install() {
	local folder
	folder=$(timeout 900 "$LAB_SOURCE/lldpd") || return
	on_all sh -ec 'cp -rsf "$0"/sbin/. /usr/sbin/; cp -rsf "$0"/lib/. /usr/lib/x86_64-linux-gnu/' \
		"/host$folder"
}

# usage: lab_leaf NODE NAME PORT [LLDPCLI_LINE...] -- the switch NAME sends on PORT, every second
# PORT is in the namespace "switch", as rail R's pR is. Every guest may have a part of one switch.
lab_leaf() {
	printf '%s\n' "configure system hostname $2" "configure system chassisid id-$2" \
		'configure lldp portidsubtype ifname' 'configure lldp tx-interval 1' \
		'configure lldp tx-hold 60' "${@:4}" |
		on "$1" sh -ec 'cat >/run/$0.conf
			ip netns exec switch lldpd -u /run/$0.socket -p /run/$0.pid -O /run/$0.conf -I $1 \
				</dev/null >/dev/null 2>&1' "$2" "$3"
}

# usage: lab_leaves -- on every node, rail R's port belongs to the switch leafR
lab_leaves() {
	local n rail job jobs=()
	for ((n = 1; n <= LAB_NODES; n++)); do
		for ((rail = 0; rail < LAB_RAILS; rail++)); do
			lab_leaf "node$n" "leaf$rail" "p$rail" &
			jobs+=($!)
		done
	done
	for job in "${jobs[@]}"; do wait "$job" || return; done
}

# usage: lab_leaf_says NODE NAME LLDPCLI_WORD... -- such as: pause, or resume
lab_leaf_says() { on "$1" lldpcli -u "/run/$2.socket" "${@:3}" </dev/null >/dev/null; }

# usage: lab_swap_cables NODE RAIL RAIL -- each of the two NICs goes to the other's switch port
lab_swap_cables() {
	printf 'link set %s\n' "p$2 down" "p$3 down" "p$2 name spare" "p$3 name p$2" "spare name p$3" \
		"p$2 up" "p$3 up" | on "$1" ip -n switch -batch -
}

# usage: lab_lldpd_start NODE [LLDPD_OPTION...], lab_lldpd_stop NODE -- the node's own, on its rails
lab_lldpd_start() {
	on "$1" sh -c 'lldpd -p /run/node.pid -I "r*" "$@" >/dev/null 2>&1' lldpd "${@:2}" </dev/null
}
lab_lldpd_stop() {
	on "$1" sh -c '[ ! -e /run/node.pid ] || kill $(cat /run/node.pid)
		rm -f /run/node.pid /run/lldpd.socket' </dev/null
}
