#!/bin/sh
# Run the real aarch64 wheels under qemu as each Pi's core. It shows that they work, never how fast.
# Needs Debian 12 with qemu-user. It changes nothing outside DIRECTORY, and needs no root.
set -eu

work=${1:?usage: device/check-aarch64.sh DIRECTORY [CORE...]}
shift
[ $# -gt 0 ] || set -- cortex-a53 cortex-a72 cortex-a76
"$(dirname "$0")/emulate-aarch64.sh" "$work" "$@"
cd "$work"
rm -rf runs

for core in "$@"; do
    edgeq() { "./$core/python" -m edgeq "$@"; }
    echo "== $core"
    edgeq doctor
    edgeq profile --buffer 200 --updates 2 --json >"profile-$core.json"
    edgeq run --learn --buffer 200 --steps 120 --out "runs/$core" --json >"run-$core.json"
    python3 - "profile-$core.json" "run-$core.json" <<'CHECK'
import json, sys
profile, run = (json.load(open(path)) for path in sys.argv[1:])
assert profile["host"]["machine"] == "aarch64" and profile["rows"][0]["transitions"] == 200
assert run["updates"] > 0 and run["learning"]["td_error"] > 0 and not run["learning"]["stopped"]
print(f"ok      profile and run --learn on an emulated {profile['host']['processor']}")
CHECK
done
