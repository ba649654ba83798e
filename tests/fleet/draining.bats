# The shipped prolog and health check, under real Slurm. Each node is a described machine.
load ../helpers
load ../nodes/nodes
load namespaces
load slurm

SHIPPED=$TESTS/../packaging/slurm
DOWN='mori: fail nic.port ionic_3: the port is DOWN'

setup_file() {
	[[ ${MORI_TEST_FULL:-} ]] || return 0
	! { fleet_unavailable || slurm_unavailable; } >/dev/null || return 0
	fleet_start 2
	slurm_start 2
	for n in 1 2; do
		describe ionic
		mv "$NODE" "$FLEET_DIR/machine-node$n"
	done
	export NODE=$FLEET_DIR/machine-node2
}
teardown_file() { fleet_stop; }

setup() {
	only_in_full
	if why=$(fleet_unavailable || slurm_unavailable); then skip "$why"; fi
	port '4: ACTIVE'
	ras 'ue: 0' 'ce: 0' 'de: 0'
	admin State=RESUME 2>/dev/null || true
	slurm_wait idle 2
}

teardown() {
	[[ -d ${FLEET_DIR:-} ]] || return 0
	for name in prolog health-check; do echo '#!/bin/sh' >"$FLEET_DIR/$name"; done
	inside node1 scancel --partition all
}

port() { put "$(nic_path ionic_3)/ports/1/state" "$1"; }
ras() { put "$(pci_path "$(gpu_pci 3)")/ras/umc_err_count" "$@"; }
admin() { inside node1 scontrol update NodeName=node2 "$@"; }
shown() { inside node1 sinfo -hN -n node2 -o '%T %E' | sed 's/^\([a-z]*\)\*/\1/'; }

# usage: configure prolog|health-check -- from now on Slurm runs it
configure() {
	printf '#!/bin/sh\nSLURM_CONF=%q MORI=%q CHECK_OPTIONS="--only nic,gpu --root %q/machine-%s" exec %q\n' \
		"$SLURM_CONF" "$MORI" "$FLEET_DIR" "\$SLURMD_NODENAME" "$SHIPPED/$1" >"$FLEET_DIR/$1"
}

# usage: by_hand prolog|health-check [SETTING=VALUE...] -- one run on node2
by_hand() {
	inside node2 env -i SLURM_CONF="$SLURM_CONF" MORI="$MORI" CHECK_OPTIONS="--only nic,gpu --root $NODE" \
		"${@:2}" "$SHIPPED/$1" 3>&-
}
health_check() { by_hand health-check "$@"; }

# usage: assert_node PATTERN -- for node2's state and reason
assert_node() {
	# shellcheck disable=SC2053 # it is a pattern
	[[ $(shown) == $1 ]] && return
	printf 'expected: %s\ngot:      %s\n' "$1" "$(shown)"
	return 1
}

# usage: stand_in SCRIPT -- prints the setting that puts it in mori's place
stand_in() {
	printf '#!/bin/sh\n%s\n' "$1" | install /dev/stdin "$BATS_TEST_TMPDIR/mori"
	echo "MORI=$BATS_TEST_TMPDIR/mori"
}

@test "the prolog drains a faulty node with a one-line reason, and no other; the health check resumes it" {
	configure prolog
	port '1: DOWN'
	run -0 inside node1 timeout 100 srun -w node1 true
	run ! inside node1 timeout 100 srun -w node2 true
	slurm_wait drained 1
	assert_node "drained $DOWN*"
	port '4: ACTIVE'
	by_hand prolog
	assert_node "drained $DOWN*"
	health_check
	assert_node 'idle none'
}

@test "as Slurm runs it, the health check drains and resumes a busy node, and its job goes on" {
	inside node1 sbatch -w node2 -o /dev/null --wrap 'sleep 300'
	slurm_wait allocated 1
	configure health-check
	port '1: DOWN'
	slurm_wait draining 1
	assert_node "draining $DOWN*"
	port '4: ACTIVE'
	slurm_wait allocated 1
	[[ $(inside node1 squeue -h -o %T) == RUNNING ]]
}

@test "an administrator's drain and reason stay, whether the node fails or passes" {
	port '1: DOWN'
	health_check
	ours=$(shown | cut -d ' ' -f 2-)
	for reason in 'new PSU' "$DOWN" "$ours RMA 7" "RMA 7: $ours" "${ours/DOWN/dead}" "$ours"$'\nRMA 7'; do
		admin State=DRAIN Reason="$reason"
		before=$(shown)
		port '1: DOWN'
		health_check
		run -1 by_hand prolog
		port '4: ACTIVE'
		health_check
		[[ $(shown) == "$before" ]]
	done
	inside node1 scontrol update NodeName=node1 State=DRAIN Reason="$ours"
	health_check SLURMD_NODENAME=node1
	slurm_wait drained 2
	inside node1 scontrol update NodeName=node1 State=RESUME
}

@test "a drain that an administrator makes during the check stays" {
	port '1: DOWN'
	health_check
	health_check "$(stand_in 'scontrol update NodeName=node2 State=DRAIN Reason=mine; echo mori: pass')"
	assert_node 'drained mine'
}

@test "a node that is down stays down, and keeps its reason" {
	admin State=DOWN Reason=mine
	port '1: DOWN'
	health_check
	assert_node 'down mine'
	admin State=RESUME
	health_check
	ours=$(shown | cut -d ' ' -f 2-)
	admin State=DOWN Reason="$ours"
	port '4: ACTIVE'
	health_check
	assert_contains "$(inside node1 scontrol show node node2)" State=DOWN+DRAIN
}

@test "a node that waits for a reboot is drained with the administrator's reason in front, and stays so" {
	inside node1 sbatch -w node2 -o /dev/null --wrap 'sleep 300'
	slurm_wait allocated 1
	inside node1 scontrol reboot Reason=BIOS node2
	port '1: DOWN'
	health_check
	port '4: ACTIVE'
	health_check
	assert_node "draining* BIOS; $DOWN*ACTIVE"
	inside node1 scontrol cancel_reboot node2
}

@test "the settings come from /etc/mori/slurm.env" {
	etc=$BATS_TEST_TMPDIR/etc
	install -D "$FLEET_DIR/hosts" "$etc/hosts"
	install -D /dev/stdin "$etc/mori/slurm.env" <<-END
		export SLURM_CONF=$SLURM_CONF
		MORI=$MORI
		CHECK_OPTIONS='--root $NODE --only gpu --fail-on gpu.ras'
	END
	ras 'ue: 0' 'ce: 0' 'de: 1'
	inside node2 unshare --mount sh -ec "mount -t overlay -o lowerdir=$etc:/etc overlay /etc; env -i $SHIPPED/health-check"
	assert_node 'drained mori: fail gpu.ras *deferred*'
}

@test "the reason follows the fault, and a fault that cannot be read any more has not gone" {
	ras 'ue: 1' 'ce: 0' 'de: 0'
	health_check
	assert_node 'drained mori: fail gpu.ras 0000:65:00.0 (GPU 3, serial *'
	ras 'Query currently inaccessible'
	port '1: DOWN'
	health_check
	assert_node "drained $DOWN*auto gpu.ras,nic.port *"
	port '4: ACTIVE'
	health_check
	assert_node 'drained *'
	ras 'ue: 0' 'ce: 0' 'de: 0'
	health_check
	assert_node 'idle none'
}

@test "a fault that an idle node does not show keeps it drained" {
	health_check "$(stand_in 'echo "mori: fail gpu.temperature 0000:65:00.0: it is at 110 C"; exit 1')"
	health_check
	assert_node 'drained mori: fail gpu.temperature*'
	health_check KEEP_DRAINED='gpu.*'
	assert_node 'drained *'
	health_check KEEP_DRAINED=
	assert_node 'idle none'
}

@test "a mori that is missing, hangs, crashes or cannot finish neither drains nor resumes" {
	for state in 'idle none' "drained $DOWN*"; do
		# shellcheck disable=SC2016 # for the stand-in
		for script in 'exec /nonexistent' 'trap "" TERM; sleep 9' 'kill -ABRT $$' 'echo mori: unknown; exit 2' \
			'exit 1' 'exit 0' 'echo mori: pass; sleep 9'; do
			for program in prolog health-check; do
				run -0 by_hand $program CHECK_SECONDS=1 "$(stand_in "$script")"
				assert_contains "$output" 'mori: unchecked'
			done
			assert_node "$state"
		done
		port '1: DOWN'
		health_check
	done
}

@test "with DRAIN_UNCHECKED it drains, though its output stays open, and a later pass resumes" {
	health_check DRAIN_UNCHECKED=yes CHECK_SECONDS=1 "$(stand_in 'setsid sleep 15 & sleep 15')" &
	timeout 12 tail --pid $! -f /dev/null
	assert_node 'drained mori: unchecked: it did not end within 1 s*'
	health_check
	assert_node 'idle none'
}

@test "text from a node is only text in the reason" {
	cd "$BATS_TEST_TMPDIR"
	# shellcheck disable=SC2016 # it must not be expanded
	printf 'mori: fail nic.port a: "it'\''s" $(touch x) `touch x` * State=RESUME|\\n\033[2J\377 [auto x 1] [a@b]\n' >line
	health_check "$(stand_in "cat $PWD/line; exit 1")"
	assert_node 'drained mori: fail nic.port a: its _(touch x) _touch x_ _ State_RESUME__n__2J_ _auto x 1_ _a_b_ ?auto nic.port *'
	[[ ! -e x ]]
	health_check
	assert_node 'idle none'
}
