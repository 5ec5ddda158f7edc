# Hands one event of an agent's hook to Moorline, and prints its answer. The folder is that of this script.
# shellcheck shell=sh
set -e
cd "${0%/*}"
trap 'rm -f $$.input $$.answer $$.ready' EXIT
cat > $$.input
mkfifo $$.ready
exec 3<> $$.ready
echo $$ > requests
read -r _ <&3
cat $$.answer
