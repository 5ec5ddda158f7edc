# Joins an agent's MCP client to Moorline through two named pipes. The folder is that of this script.
# shellcheck shell=sh disable=SC2094
set -e
cd "${0%/*}"
mkfifo $$.in $$.out
# Opening a pipe both ways never waits. Descriptor 4 keeps the second from ending before Moorline has opened it.
exec 3<> $$.in 4<> $$.out 5< $$.out 6<&0
echo $$ > connections
read -r _ <&5
rm $$.in $$.out
cat <&6 >&3 4>&- 5<&- &
exec cat <&5 3>&- 4>&- 6<&-
