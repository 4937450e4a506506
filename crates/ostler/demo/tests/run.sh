#!/bin/sh
# shellcheck source=../price.sh
. ./price.sh

count=0 status=0
expect() {
    count=$((count + 1))
    if [ "$2" = "$3" ]; then
        echo "ok $count - $1"
    else
        echo "not ok $count - $1"
        status=1
    fi
}

expect "no discount" "$(total 1000 0)" 1000
expect "ten percent off" "$(total 1000 10)" 900

echo "1..$count"
exit $status
