# shellcheck shell=bash
# A small, noisy MCP server. With MODERN set it speaks only the revision that has no handshake.
echo "a banner that is not JSON"
head -c 200000 /dev/zero | tr '\0' x >&2
tool() { printf '{"name":"%s","inputSchema":{"type":"object"}%s}' "$1" "$2"; }
reply() { printf '{"jsonrpc":"2.0","id":%s,"result":{%s%s}}\n' "$id" "${MODERN:+\"resultType\":\"complete\",}" "$1"; }
say() { reply "\"content\":[{\"type\":\"text\",\"text\":\"$1\"}]$2"; }
long=$(printf 'long.%.0s' {1..16})
tools="$(tool pid ',"annotations":{"readOnlyHint":true}')"
for name in grow hang cancelled die fail picture summary repeated roots "${long}a" "${long}b"; do tools+=",$(tool "$name")"; done
[ "$SLOPPY" ] && tools+=',{"name":"bare"},{"name":"wrong","inputSchema":"none"}'
cache=${MODERN:+',"ttlMs":0,"cacheScope":"private"'}
while read -r line; do
  [[ $line =~ \"id\":([0-9]+) ]] && id=${BASH_REMATCH[1]}
  case $MODERN$line in
    1*'"initialize"'*) echo '{"jsonrpc":"2.0","id":'"$id"',"error":{"code":-32601,"message":"no"}}' ;;
    1*'"server/discover"'*) reply '"supportedVersions":["2026-07-28"],"capabilities":{"tools":{}}'"$cache" ;;
    *'"initialize"'*)
      reply '"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"serverInfo":{"name":"t","version":"1"},"instructions":"Be kind."' ;;
    *'"tools/list"'*'"cursor":"2"'*) reply "\"tools\":[$tools]$cache" ;;
    *'"tools/list"'*) reply "\"tools\":[$(tool first)],\"nextCursor\":\"2\"$cache" ;;
    *'"notifications/cancelled"'*) cancelled=1; [ "$asked" ] && id=$asked say yes ;;
    *'"name":"cancelled"'*) asked=$id; [ "$cancelled" ] && say yes ;;
    *'"name":"pid"'*) say $$ ;;
    *'"name":"grow"'*)
      tools+=",$(tool grown)"
      echo '{"jsonrpc":"2.0","method":"notifications/tools/list_changed"}'
      say grew ;;
    *'"name":"die"'*) echo "last words" >&2; exit 1 ;;
    *'"name":"fail"'*) say broke ',"isError":true' ;;
    *'"name":"picture"'*) reply '"content":[{"type":"image","data":"AAAA","mimeType":"image/png"}]' ;;
    *'"name":"summary"'*) say found ',"structuredContent":{"n":2}' ;;
    *'"name":"repeated"'*) say '{\"n\": 2}' ',"structuredContent":{"n":2}' ;;
    *'"name":"roots"'*) asked=$id; echo '{"jsonrpc":"2.0","id":"r","method":"roots/list"}' ;;
    *'"uri"'*) [[ $line =~ file:[^\"]* ]] && id=$asked say "${BASH_REMATCH[0]}" ;;
    *'"name":"long'*) [[ $line =~ long\.([ab]) ]] && say "${BASH_REMATCH[1]}" ;;
  esac
done
