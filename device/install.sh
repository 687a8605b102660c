#!/bin/sh
# Install edgeq's device side, and its service, on 64-bit Raspberry Pi OS.
set -eu

usage="usage: sudo device/install.sh [--wheels DIRECTORY] [--no-atari] [--no-service] [--prefix DIRECTORY]"
here=$(cd "$(dirname "$0")" && pwd)
prefix=/opt/edgeq wheels="" extra="[atari]" service=yes

fail() {
    echo "install.sh: $1" >&2
    exit 1
}

while [ $# -gt 0 ]; do
    case $1 in
    --wheels) wheels=${2:?$usage} && shift ;;
    --prefix) prefix=${2:?$usage} && shift ;;
    --no-atari) extra="" ;;
    --no-service) service="" ;;
    -h | --help) echo "$usage" && exit ;;
    *) fail "unknown option $1; $usage" ;;
    esac
    shift
done

[ "$(getconf LONG_BIT)" = 64 ] ||
    fail "this system is 32-bit and onnxruntime needs 64; install 64-bit Raspberry Pi OS"
python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    fail "edgeq needs Python 3.11 or later; install Raspberry Pi OS Bookworm or later"
python3 -c 'import ensurepip' 2>/dev/null ||
    fail "Python's venv is missing; run: sudo apt install python3-venv"
[ -z "$service" ] || [ "$(id -u)" = 0 ] ||
    fail "installing the service needs root; use sudo, or --no-service with --prefix"
case $prefix in
/*[!A-Za-z0-9/._-]* | [!/]*)
    [ -z "$service" ] || fail "a service needs a plain absolute --prefix, such as /opt/edgeq"
    ;;
/home/* | /root/* | /tmp/* | /var/tmp/*)
    [ -z "$service" ] || fail "the service cannot see $prefix; choose a --prefix such as /opt/edgeq"
    ;;
esac

if [ -n "$wheels" ]; then
    set -- "$wheels"/edgeq-*.whl
    if [ $# != 1 ] || [ ! -f "$1" ]; then
        fail "$wheels must hold exactly one edgeq wheel; fill a new directory with device/fetch-wheels.sh"
    fi
    set -- --no-index --find-links "$wheels" "$1$extra"
else
    set -- "$here/..$extra"
fi
# The Pi's camera and GPIO libraries come from apt.
python3 -m venv --system-site-packages "$prefix"
"$prefix/bin/pip" install --quiet --only-binary :all: "$@"
# pip keeps an installed edgeq that has the same version number.
"$prefix/bin/pip" install --quiet --force-reinstall --no-deps "$@"
mkdir -p "$prefix/environments"

if [ -n "$service" ]; then
    id edgeq >/dev/null 2>&1 ||
        useradd --system --home-dir /var/lib/edgeq --shell /usr/sbin/nologin edgeq
    for group in video gpio i2c spi dialout; do
        if getent group $group >/dev/null; then usermod --append --groups $group edgeq; fi
    done
    sed "s|/opt/edgeq|$prefix|" "$here/edgeq.service" >/etc/systemd/system/edgeq.service
    [ -e /etc/default/edgeq ] || sed "s|/opt/edgeq|$prefix|" "$here/edgeq.default" >/etc/default/edgeq
    if [ -d /run/systemd/system ]; then systemctl daemon-reload; fi
    # The service is not started, because that could move a robot.
    echo "Edit /etc/default/edgeq, then: sudo systemctl enable edgeq && sudo systemctl restart edgeq"
fi
cd "$prefix" && bin/edgeq doctor
