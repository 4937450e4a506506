# shellcheck shell=sh

# total CENTS PERCENT: the price after a discount.
total() {
    echo $(($1 - $1 * $2 / 10))
}
