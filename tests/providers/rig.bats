#!/usr/bin/env bats
# tests/providers/run itself, and other people's programs under it.
# shellcheck disable=SC2154,SC2016 # bats sets stderr; the command expands its own variables
load ../helpers
load providers

needs() { command -v "$1" >/dev/null || skip "$1 is not installed"; }

@test "the command has its own input, output and status, from any folder, and nothing is left" {
	cd "$BATS_TEST_TMPDIR"
	mkdir temporary
	TMPDIR=$PWD/temporary rig -- sh -c 'cat; pwd; echo to stderr >&2; exit 3' <<<'from stdin'
	assert_status 3
	[[ $output == "from stdin"$'\n'"$PWD" && $stderr == 'to stderr' ]]
	rmdir temporary
}

@test "a signal to the rig reaches the command" {
	rig -- sh -c 'trap "exit 9" TERM; kill -TERM $PPID; for i in $(seq 200); do sleep 0.1; done'
	assert_status 9
	rig -- sh -c 'kill -KILL $$'
	assert_status 137
}

@test "wrong usage is named, and runs nothing" {
	for wrong in '--nics 9' '--delay soon' '--fault melt' '--fault error=3' '--fault down,nic=4' --fast; do
		# shellcheck disable=SC2086
		rig $wrong -- echo ran
		[[ $status == 125 && ! $output && $stderr == *"${wrong% *}"* ]]
	done
	VENDOR=rxe rig -- echo ran
	assert_status 125
}

@test "without micromamba, ionic is a named skip" {
	! compgen -G "$(pkg-config --variable=libdir libibverbs)/libibverbs/libionic*" ||
		skip "this machine's own rdma-core has ionic"
	mkdir "$BATS_TEST_TMPDIR/bin"
	for tool in bash env dirname readlink mkdir flock rm pkg-config; do
		ln -s "$(command -v $tool)" "$BATS_TEST_TMPDIR/bin"
	done
	bare=(env PATH="$BATS_TEST_TMPDIR/bin" XDG_CACHE_HOME="$BATS_TEST_TMPDIR/cache")
	run --separate-stderr "${bare[@]}" "$RIG" ionic -- true
	[[ $status == 77 && ! $output && $stderr == 'SKIP ionic: '*micromamba ]]
	run "${bare[@]}" "$TESTS/providers/tap" ionic -- true
	assert_contains "$output" 'ok 1 - ionic # SKIP'
}

@test "a copy of the prepared rig loads only its own libraries" {
	needs ibv_devices
	cp -a "$("$TESTS/providers/prepare" mlx5)" "$BATS_TEST_TMPDIR/copy"
	PROVIDERS_PREPARED=$BATS_TEST_TMPDIR/copy XDG_CACHE_HOME=/nonexistent rig --nics 3 -- \
		sh -c 'ibv_devices; ldd "$(command -v ibv_devices)"'
	assert_contains "$output" mlx5_2
	assert_contains "$output" "$BATS_TEST_TMPDIR/copy/lib/libibverbs.so.1"
}

@test "the shell and Python see each node's NICs in sysfs" {
	rig --nodes 2 --nics 2 -- ssh node1 'hostname; ls /sys/class/infiniband
		cat /sys/class/infiniband/mlx5_1/ports/1/gids/3
		/usr/bin/python3 -c "import glob; print(open(glob.glob(\"/sys/class/infiniband/*/device/vendor\")[0]).read())"'
	assert_status 0
	[[ ${output//$'\n'/ } == 'node1 mlx5_0 mlx5_1 0000:0000:0000:0000:0000:ffff:0a0b:0002 0x15b3' ]]
}

@test "a program that loads libibverbs late can open a NIC" {
	rig --nics 1 -- /usr/bin/python3 -IS -c 'if True:
		import ctypes as c
		verbs = c.CDLL("libibverbs.so.1")
		verbs.ibv_get_device_list.restype = c.POINTER(c.c_void_p)
		verbs.ibv_open_device.restype = c.c_void_p
		assert verbs.ibv_open_device(c.c_void_p(verbs.ibv_get_device_list(None)[0]))'
	assert_status 0
}

@test "ibv_devinfo names each vendor's card" {
	needs ibv_devinfo
	for card in mlx5:4129 bnxt:5984 ionic:4098; do
		VENDOR=${card%:*} rig --nics 1 -- ibv_devinfo -v
		[[ $status == 0 && $output == *vendor_part_id:*"${card#*:}"*PORT_ACTIVE*'RoCE v2'* ]]
	done
}

@test "perftest's count of its writes is the model's" {
	needs ib_write_bw
	only_in_full
	for vendor in mlx5 bnxt ionic; do
		VENDOR=$vendor rig -- sh -c 'set -- ib_write_bw -F -p "$0" -n 500 -s 4096; "$@" >/dev/null &
			for i in $(seq 50); do sleep 0.2; "$@" 127.0.0.1 && wait $! && exit; done; exit 1' "$(free_port)"
		assert_clean
		assert_counters 'map([.requests.write, .bytes.all]) | sort == [[0, 0], [500, 500 * 4096]]'
	done
}

@test "the model sleeps while its NICs are idle" {
	needs ibv_asyncwatch
	rig -- sh -c 'timeout 1 ibv_asyncwatch >/dev/null; cut -d " " -f 14,15 /proc/$PPID/stat'
	((${output/ /+} < $(getconf CLK_TCK) / 4))
}
