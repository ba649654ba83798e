#!/usr/bin/env bash
# From a fresh machine to a verdict, or to the tests.
set -euo pipefail
cd "$(dirname "$0")"

usage() {
	cat <<'END'
usage: ./quickstart.sh [PEER] [CHECK OPTION...]   build, then run mori check
       ./quickstart.sh test [--full] [SUITE...]   build, then run the tests and linters

Missing packages are installed with apt or dnf; packages/ lists them.
END
}

say() { printf 'quickstart: %s\n' "$*" >&2; }

as_root() {
	if ((EUID == 0)); then
		"$@"
	elif command -v sudo >/dev/null; then
		sudo "$@"
	else
		say "this needs root, and there is no sudo. Have an administrator run: $*"
		return 2
	fi
}

apt_has() { [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]; }
dnf_has() { rpm -q --whatprovides "$1" >/dev/null 2>&1; }

apt_offers() { [[ $(apt-cache madison "$1") ]]; }
dnf_offers() { dnf -q info "$1" &>/dev/null; }

apt_refresh() { as_root apt-get -qq update; }
dnf_refresh() { :; }

apt_install() {
	as_root env DEBIAN_FRONTEND=noninteractive \
		apt-get -qq -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "$@" >/dev/null
}

dnf_install() {
	as_root dnf -q install -y "$@" && return
	say "dnf could not install them; on RHEL and its kin, enable the CRB and EPEL repositories"
	return 2
}

# usage: choose MANAGER A|B|... -- the first that is installed or offered, or else the last
choose() {
	local choices=$2
	while [[ $choices == *'|'* ]] && ! "$1_has" "${choices%%|*}" && ! "$1_offers" "${choices%%|*}"; do
		choices=${choices#*|}
	done
	echo "${choices%%|*}"
}

# usage: missing_packages MANAGER LIST...
missing_packages() {
	local column=1 choices package
	[[ $1 == apt ]] || column=2
	grep -hv '^\(#\|$\)' "${@:2}" | tr -s ' \t' ' ' | cut -d ' ' -f $column | sort -u |
		while read -r choices; do
			package=$(choose "$1" "$choices")
			[[ $package == - ]] || "$1_has" "$package" || echo "$package"
		done
}

# usage: install_packages LIST...
install_packages() {
	local manager missing

	if command -v apt-get >/dev/null; then
		manager=apt
	elif command -v dnf >/dev/null; then
		manager=dnf
	else
		say "found neither apt nor dnf; going on in the hope that what $* lists is installed"
		return
	fi
	[[ ${refresh:-} || $(missing_packages $manager "$@") ]] || return 0
	"${manager}_refresh" </dev/null >&2 || return
	mapfile -t missing < <(missing_packages $manager "$@")
	((${#missing[@]})) || return 0
	say "installing with $manager: ${missing[*]}"
	"${manager}_install" "${missing[@]}" </dev/null >&2
}

# usage: cached NAME -- prints a variable of the build
cached() { sed -n "s/^$1:[A-Z]*=//p" build/CMakeCache.txt; }

# Installs the build's packages and, unless the user has one or has chosen one, a compiler for the
# AMD kernels. All else works without that compiler, and the build says what was left out.
prepare_build() {
	local notices
	install_packages packages/build.txt
	notices=$(cmake -B build 2>&1 >/dev/null) || { echo "$notices" >&2 && exit 2; }
	[[ $(cached MORI_MISSING_AMD) && -z $(cached MORI_CLANG) ]] || return 0
	# Stale package lists would offer none, and so none would seem to be missing.
	refresh=1 install_packages packages/compiler.txt || say "could not install clang and lld"
}

# When TCP is asked for, nic.fabric is skipped exactly if the node has no NIC.
has_rdma_nic() {
	local report
	report=$(env -u MORI_RDMA_DEVICES build/mori check --passive --config /dev/null \
		--transport tcp --only nic.fabric --json) || true
	[[ $report != *'"status": "skip"'* ]]
}

case ${1:-} in
-h | --help)
	usage
	;;
test)
	prepare_build
	install_packages packages/{kernels,lab,python,test}.txt
	[[ ${2:-} != --full ]] || install_packages packages/full/*.txt
	exec tests/run "${@:2}"
	;;
*)
	prepare_build
	say "building build/mori"
	cmake -B build >/dev/null
	cmake --build build -j "$(nproc)" >/dev/null
	if (($#)) || has_rdma_nic; then
		exec build/mori check "$@"
	fi
	say "this machine has no RDMA NIC, so running: mori check --transport tcp localhost"
	exec build/mori check --transport tcp localhost
	;;
esac
