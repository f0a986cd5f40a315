# An MCP server on stdio. It notes each start and message in files of its working directory.
echo $$ >>starts
echo "not JSON, as some servers print"
reply() { printf '{"jsonrpc":"2.0","id":%s,"result":%s}\n' "$id" "$1"; }
say() { reply '{"content":[{"type":"text","text":"'"$1"'"}],"isError":'"${2:-false}"'}'; }
tool() { printf '{"name":"%s","inputSchema":{"type":"object"}}' "$1"; }

while read -r line; do
    printf '%s\n' "$line" >>heard
    id=${line#*\"id\":}
    id=${id%%[,\}]*}
    case $line in
    *'"initialize"'*)
        reply '{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"t","version":"1"}}' ;;
    *'"ping"'*) reply '{}' ;;
    *'"cursor"'*)
        reply "{\"tools\":[$(tool a.b),$(tool a_b),$(tool "$(printf '%070d' 1)"),$(tool "$(printf '%070d' 2)")]}" ;;
    *'"tools/list"'*) reply "{\"tools\":[$(tool do)],\"nextCursor\":\"2\"}" ;;
    *'"a.b"'*) say "dotted" ;;
    *'"pid"'*) say "$$" ;;
    *'"env"'*) say "$(env | tr -cs 'A-Za-z0-9_=-' ' ')" ;;
    *'"fail"'*) say "no such order" true ;;
    *'"picture"'*) reply '{"content":[{"type":"image","data":"AA==","mimeType":"image/png"}],"structuredContent":{"n":1}}' ;;
    *'"dot"'*) reply '{"content":[{"type":"image","data":"iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg==","mimeType":"image/png"}]}' ;;
    *'"flood"'*) head -c 1000000 /dev/zero >&2; say "flooded" ;;
    *'"die"'*) echo "bad token $TOKEN" >&2; exit 3 ;;
    *'"orphan"'*) sleep 999 & exit 4 ;;
    *'"freeze"'*) sleep 999 ;;
    esac
done
# It ignores the end of its input.
sleep 999
