#!/usr/bin/env bats
# shellcheck disable=SC2154,SC2016 # bats sets stderr; the stand-ins' shells expand their own text
load ../helpers

OUTCOMES='[.steps[] | "\(.name):\(.outcome)"] | join(" ")'

setup() {
	ARCHIVE=$BATS_TEST_TMPDIR/results.tar.gz
	export TMPDIR=$BATS_TEST_TMPDIR/tmp PATH=$BATS_TEST_TMPDIR/bin:$PATH
	mkdir "$TMPDIR" "$BATS_TEST_TMPDIR/bin"
	RIG=()
}

ladder() { run --separate-stderr "${RIG[@]}" "$MORI" first-hardware --quick --json -o "$ARCHIVE" "$@"; }
archived() { tar -xzOf "$ARCHIVE" ${1:+"mori-first-hardware/$1"}; }

# usage: tool NAME SCRIPT
tool() {
	printf '#!/bin/sh\n%s\n' "$2" >"$BATS_TEST_TMPDIR/bin/$1"
	chmod +x "$BATS_TEST_TMPDIR/bin/$1"
}

# usage: under_rig VENDOR [OPTION...]
under_rig() {
	TMPDIR=/tmp
	RIG=("$TESTS/providers/run" "$@" --nics 2 --)
	"${RIG[@]}" true || skip "the $1 provider cannot be had"
}

@test "with no NIC, the node's steps pass, RDMA never passes over TCP, and the archive says so" {
	! compgen -G '/sys/class/infiniband/*' || skip "this machine has an RDMA NIC"
	ladder --device cpu --only 'ordering,stress,io-local,fabric,io-read,proxy-stress,proxy-sweep,ibgda-stress'
	assert_status 2
	assert_json "$OUTCOMES" "ordering:passed stress:passed io-local:passed fabric:skipped io-read:incomplete proxy-stress:incomplete proxy-sweep:incomplete ibgda-stress:skipped"
	assert_json '.steps[6].detail' "not run, since proxy-stress did not pass"
	assert_contains "$(archived README.txt)" "Command: MORI_SHMEM_TRANSPORT=rdma mori bench-ep --cmd stress"
	assert_contains "$(archived README.txt)" "prove nothing of a GPU"
	assert_contains "$(archived proxy-stress.log)" "no RDMA NIC"
	archived stress.json | jq -en 'input | .verified'
	[[ -z $(ls -A "$TMPDIR") ]]
}

@test "a machine without a GPU does not pass on its CPU" {
	[[ ! -e /dev/kfd && ! -e /dev/nvidiactl ]] || skip "this machine has a GPU"
	ladder --only ordering,stress,io-local
	assert_status 2
	assert_json "$OUTCOMES" "ordering:incomplete stress:incomplete io-local:incomplete"
}

# The model is too slow for check's limits.
under_slow_rig() {
	under_rig mlx5 --nodes 2
	mkdir -p "$BATS_TEST_TMPDIR/home/.mori"
	echo SILENCE=fabric.bandwidth,fabric.local_bandwidth >"$BATS_TEST_TMPDIR/home/.mori/mori.conf"
	RIG+=(env "HOME=$BATS_TEST_TMPDIR/home")
}

@test "the fabric does not pass if GPU memory was never tried" {
	[[ ! -e /dev/kfd && ! -e /dev/nvidiactl ]] || skip "this machine has a GPU"
	under_slow_rig
	ladder --only fabric node1
	assert_json '.steps[0].detail' "fabric.gpu_memory was not tested: GPU memory was not tried: there is no GPU"
}

@test "an incast without congestion does not pass" {
	only_in_full
	under_slow_rig
	ladder --device cpu --only fabric,incast node1
	assert_json "$OUTCOMES" "fabric:passed incast:incomplete"
	assert_contains "$(jq -r '.steps[1].detail' <<<"$output")" "no congestion was seen"
}

@test "a step that hangs is ended with its children, one that crashes fails, and the next still runs" {
	tool lspci 'echo begun; trap "" TERM; sleep 600 & echo $! >"$TMPDIR/../pid"; trap - TERM; wait'
	tool ibv_devinfo 'kill -SEGV $$'
	tool dmesg 'echo amdgpu: a fault; exit 3'
	ladder --only pci,verbs,kernel-log --timeout 1
	assert_status 1
	assert_json "$OUTCOMES" "pci:incomplete verbs:failed kernel-log:recorded"
	assert_json '.steps[0].detail' "it was ended after 1 s"
	[[ $(archived pci.log) == begun && $(ps -o stat= -p "$(<"$BATS_TEST_TMPDIR/pid")") != [RS]* ]]
}

@test "an interrupt still leaves the archive" {
	tool lspci 'kill -TERM $PPID; sleep 600'
	ladder --only pci,ordering
	assert_status 2
	assert_json '[.steps[].detail]' '["interrupted","not run: interrupted"]'
	archived summary.json | jq -en 'input | .steps | length == 2'
}

@test "the archive has no token, no command of --remote-exec, and only the kernel's lines on devices" {
	export MORI_TOKEN=token-of-mori HF_TOKEN=token-of-a-hub DB_PASSWORD='with "quotes"' EMPTY_KEY=1
	tool lspci 'env; jq -n env.DB_PASSWORD'
	tool dmesg 'echo "Command line: amdgpu.noretry=1 iscsi=chap-words"; echo audit: a login; echo amdgpu: 1 fault'
	tool ssh 'echo "$@" >&2; exit 255'
	ladder --only pci,peer,fabric,kernel-log --remote-exec 'login word-of-a-user' node2
	assert_json "$OUTCOMES" "pci:recorded peer:incomplete fabric:incomplete kernel-log:recorded"
	for secret in token-of quotes chap-words audit word-of-a-user; do
		refute_contains "$(archived)" "$secret"
	done
	assert_contains "$(archived pci.log)" "HF_TOKEN=[removed]"
	[[ $(archived kernel-log.log) == "amdgpu: 1 fault" ]]
}

@test "a variable that only looks like a secret does not break the archive's JSON" {
	ulimit -S -l 128 || skip "the limit on locked memory is too low"
	MAX_TOKENS=131072 ladder --only node
	archived node.json | jq -en 'input | .nodes[0].host.memlock == 131072'
}

@test "wrong usage and a place that cannot be written are refused before any step" {
	for words in '--only nosuch' '--skip stress,' 'a b' 'node[1-2]' '--remote-exec x' '--device tpu'; do
		# shellcheck disable=SC2086
		ladder $words
		assert_status 64
	done
	ladder -o "$BATS_TEST_TMPDIR/absent/results.tar.gz"
	assert_status 2
	[[ $stderr == "mori: cannot write "* && -z $output && ! -e $ARCHIVE ]]
}

@test "the page names every step" {
	for step in $("$MORI" first-hardware --list --json | jq -r '.steps[].name | sub("nicctl-.*"; "nicctl-")'); do
		assert_contains "$(<"$TESTS/../docs/first-hardware.md")" "\`$step"
	done
	[[ $step == kernel-log ]]
}

@test "two nodes of mlx5 pass on the proxy, with four QPs to each peer, and on IBGDA" {
	under_rig mlx5 --nodes 2 --counters "$BATS_TEST_TMPDIR/four"
	ladder --device cpu --only proxy-stress node1
	assert_status 0
	RIG[5]=$BATS_TEST_TMPDIR/two
	MORI_NUM_QP_PER_PE=2 ladder --device cpu --only proxy-stress node1
	# Each of four ranks has two peers on the other node.
	(($(wc -l <"$BATS_TEST_TMPDIR/four") - $(wc -l <"$BATS_TEST_TMPDIR/two") == 4 * 2 * 2))
	ladder --device cpu --only ibgda-stress node1
	assert_status 0
	assert_json "$OUTCOMES" ibgda-stress:passed
}

@test "a transfer that only a further NIC could carry fails its step" {
	under_rig mlx5 --fault drop,nic=0,after=20
	# Striped, a fast run may end before the first NIC has had its share.
	MORI_IO_NUM_NICS_PER_TRANSFER=1 ladder --device cpu --only io-write
	assert_status 1
	assert_contains "$(jq -r '.steps[0].detail' <<<"$output")" "slower path (other NICs)"
}

@test "every step of the runtime passes on two nodes of each vendor" {
	only_in_full
	for vendor in mlx5 bnxt ionic; do
		under_rig $vendor --nodes 2
		# The model is too slow for check's limits.
		ladder --device cpu --skip node,fabric,dmabuf,perftest,incast node1
		assert_status 0
		assert_json '[.steps[] | select(.outcome == "passed")] | length' "$([[ $vendor == mlx5 ]] && echo 17 || echo 14)"
	done
}
