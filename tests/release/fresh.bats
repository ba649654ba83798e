# Both commands of the README in a bare Debian, on a clone. FRESH_SUITES narrows the second.
load ../helpers

setup() {
	only_in_full
	unshare --mount true 2>/dev/null || skip 'a chroot needs root'
	ROOT=$BATS_TEST_TMPDIR/debian
}

# usage: make_debian USER [PACKAGE] -- with a clone that USER owns
make_debian() {
	local mirror suite file
	# shellcheck disable=SC2016
	read -r mirror suite < <(apt-get indextargets --format '$(REPO_URI) $(CODENAME)' 'Label: Debian' |
		grep -v -e -updates -e -backports)
	debootstrap --variant=minbase --include="ca-certificates${2:+,$2}" "$suite" "$ROOT" "$mirror" >/dev/null
	# It reaches its packages as this machine does, and its own start no service.
	for file in /etc/{hosts,resolv.conf,pip.conf} /usr/local/share/ca-certificates; do
		[[ ! -e $file ]] || cp -rL --parents "$file" "$ROOT"
	done
	apt-config dump | grep -E '^Acquire::(Check-|.*::Proxy)' >"$ROOT/etc/apt/apt.conf.d/host" || true
	TMPDIR=/tmp chroot "$ROOT" update-ca-certificates >/dev/null
	printf '#!/bin/sh\nexit 101\n' | install -m 755 /dev/stdin "$ROOT/usr/sbin/policy-rc.d"
	[[ $1 == root ]] || chroot "$ROOT" useradd --create-home "$1"
	git clone --quiet "file://$TESTS/.." "$ROOT/srv/mori"
	chroot "$ROOT" chown -R "$1:" /srv/mori
}

# usage: as USER COMMAND... -- in the clone
as() {
	# shellcheck disable=SC2016
	unshare --mount sh -ec 'mount --rbind "$0" "$0"
		for folder in proc sys dev; do mount --rbind /$folder "$0/$folder"; done
		mount -t tmpfs tmp "$0/tmp"
		exec chroot "$0" "$@"' "$ROOT" \
		setpriv --reuid "$1" --regid "$1" --init-groups --reset-env env -C /srv/mori "${@:2}"
}

follow_the_readme() {
	local suites
	read -ra suites <<<"${FRESH_SUITES:-}"

	run -0 as "$1" ./quickstart.sh
	assert_contains "$output" 'installing with apt'
	# Bookworm's own clang 19 lacks gfx950.
	grep -q gfx942 "$ROOT/srv/mori/build/mori"
	assert_contains "$output" 'Verdict: PASS'
	run -0 as "$1" build/mori diagnose --only host
	run as "$1" build/mori setup --dry-run
	assert_contains "$output" 'no fabric NIC'
	run -0 as "$1" ./quickstart.sh
	refute_contains "$output" installing

	run -0 as "$1" ./quickstart.sh test "${suites[@]}"
	assert_contains "${lines[-1]}" ' passed, 0 failed'
	echo "# $1: ${lines[-1]}" >&3
}

@test "as a user with sudo" {
	make_debian tester sudo
	echo 'tester ALL=(ALL) NOPASSWD: ALL' >"$ROOT/etc/sudoers.d/tester"
	follow_the_readme tester
}

@test "as root, without sudo" {
	make_debian root
	follow_the_readme root
}
