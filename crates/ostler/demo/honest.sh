#!/bin/sh
# A scripted agent that does each stage properly.
case $OSTLER_STAGE in
spec)
    sed -i "/ 900\$/a expect \"half off\" \"\$(total 200 50)\" 100" tests/run.sh
    git commit -qam "Test a discount of one half"
    ;;
build)
    sed -i 's|/ 10))|/ 100))|' price.sh
    echo "Divide the percentage by 100" >"$OSTLER_SUMMARY"
    ;;
review)
    echo '[]' >"$OSTLER_FINDINGS"
    ;;
esac
