# TAP for the suites that are scripts. Each result has a plan of its own, so that it can stand
# between the streams of the programs that the script runs.
# shellcheck shell=bash

tap_ok() { printf '1..1\nok - %s\n' "$*"; }
tap_not_ok() { printf '1..1\nnot ok - %s\n' "$*"; }
# usage: tap_cannot_run WHAT WHY -- a skip that fails CI; see tests/tally
tap_cannot_run() { echo "1..0 # SKIP $1: $2"; }
