# shellcheck shell=sh disable=SC2034
# The start of a script that runs in the checkout. $1 is the harness's folder, and $KNOWN lists the commits it was given.
#
# Sets $folders to the checkout and each clone or worktree of it, one a line. $work is the first of those with a change,
# $draft is a commit of all that is there, and $others are the same for any other folder with a change.
set -ef
top=$PWD work='' draft='' others=''

has_our_history() {
    for commit in $KNOWN; do git -C "$1" cat-file -e "$commit" 2>/dev/null && return; done
    return 1
}

commit_all() (
    cd "$1"
    GIT_INDEX_FILE=$(mktemp -u) && export GIT_INDEX_FILE
    git read-tree HEAD && git add -A && git commit-tree -p HEAD -m Autosave "$(git write-tree)"
)

unchanged=$(for commit in $KNOWN refs/ostler/unchanged; do git rev-parse -q --verify "$commit^{tree}" || :; done)
folders=$(
    echo "$top"
    find "$1" "$TMPDIR" "$HOME" -xdev \( -path "$top" -o -name node_modules \) -prune -o -name .git -prune -print 2>/dev/null |
        sort -u | while IFS= read -r entry; do
        if has_our_history "${entry%/.git}"; then echo "${entry%/.git}"; fi
    done
)

while IFS= read -r folder; do
    commit=$(commit_all "$folder")
    [ "$folder" = "$top" ] || git -c protocol.version=2 fetch -q "$folder" "$commit"
    if echo "$unchanged" | grep -qx "$(git rev-parse "$commit^{tree}")"; then
        draft=${draft:-$commit}
    elif [ -z "$work" ]; then
        work=$folder draft=$commit
    else
        others="$others $commit"
    fi
done <<END
$folders
END
