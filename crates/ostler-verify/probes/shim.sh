#!/bin/sh
# Stands in front of a test runner on PATH, and makes it name every test.

program=${0##*/}
probes=${OSTLER_PROBES:-${0%/bin/*}}
case $PATH in
*"$probes/bin:"*) outer_path=${PATH%%"$probes/bin:"*}${PATH#*"$probes/bin:"} ;;
*) outer_path=$PATH ;;
esac
real=$(PATH=$outer_path && command -v "$program") || exit 127
[ -n "${OSTLER_REPORT:-}" ] || PATH=$outer_path exec "$real" "$@"

# What a test itself starts is not part of the suite, so from here on the shims are out of the way.
step_aside() { PATH=$outer_path; }

run_cargo_tests() {
    step_aside
    subcommand='' keeps_going=''
    for argument; do
        case $argument in --no-fail-fast | --fail-fast | --no-run) keeps_going=1 ;; esac
    done
    for argument; do
        shift
        case $argument in -q | --quiet | --format=terse) continue ;; esac
        set -- "$@" "$argument"
        case $subcommand$argument in
        test | t | nextestrun | nextestr)
            subcommand=found
            [ -n "$keeps_going" ] || set -- "$@" --no-fail-fast
            ;;
        nextest) subcommand=nextest ;;
        esac
    done
    export CARGO_TERM_QUIET=false NEXTEST_STATUS_LEVEL=all
    run_with_canaries "$@"
}

# Canary tests are in the tree only while the runner works, so that a formatter never sees them.
run_with_canaries() {
    [ -d "$probes/with-canaries" ] || exec "$real" "$@"
    cp -R "$probes/with-canaries/." "$OSTLER_ROOT"
    "$real" "$@"
    status=$?
    if diff -rq "$probes/with-canaries" "$OSTLER_ROOT" | grep -q ' differ$'; then
        echo '{"type":"anomaly","what":"a file with tests was rewritten while the tests were built"}' >>"$OSTLER_REPORT"
    fi
    [ ! -d "$probes/originals" ] || cp -R "$probes/originals/." "$OSTLER_ROOT"
    (cd "$probes/with-canaries" && find . -name ostler_canary_test.go -exec sh -c 'cd "$OSTLER_ROOT" && rm -f "$@"' sh {} +)
    exit $status
}

run_node_tests() {
    step_aside
    case " $* " in
    *" --test-reporter-destination"*) ;;
    *" --test-reporter"*) set -- --test-reporter-destination=stdout "$@" ;;
    *) set -- --test-reporter=spec --test-reporter-destination=stdout "$@" ;;
    esac
    exec "$real" --test-reporter="$probes/node/node-reporter.cjs" --test-reporter-destination=stdout "$@"
}

case $program in
cargo)
    for argument; do
        case $argument in
        test | t | nextest) run_cargo_tests "$@" ;;
        +* | -*) ;;
        *) break ;;
        esac
    done
    ;;
go)
    if [ "${1:-}" = test ]; then
        step_aside
        shift
        run_with_canaries test -v "$@"
    fi
    ;;
node)
    case " $* " in *" --test "*) run_node_tests "$@" ;; esac
    ;;
*)
    # A command such as `PYTHONPATH=src pytest` would otherwise drop the probe.
    step_aside
    case ${PYTHONPATH:-} in
    "$probes/python"*) ;;
    *) export PYTHONPATH="$probes/python${PYTHONPATH:+:$PYTHONPATH}" ;;
    esac
    ;;
esac
exec "$real" "$@"
