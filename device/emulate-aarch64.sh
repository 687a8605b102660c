#!/bin/sh
# Create DIRECTORY/CORE/python: Debian's arm64 Python with the real wheels, under qemu as a Pi's core.
# Needs Debian 12 with qemu-user. It changes nothing outside DIRECTORY, and needs no root.
set -eu

here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${1:?usage: device/emulate-aarch64.sh DIRECTORY CORE...}"
work=$(cd "$1" && pwd) root=$(cd "$1" && pwd)/root
shift

for core in "$@"; do
    case $core in
    cortex-a53) part=0xd03 features="" ;;
    cortex-a72) part=0xd08 features="" ;;
    cortex-a76) part=0xd0b features=" atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp" ;;
    *) echo "unknown core $core; choose cortex-a53, cortex-a72 or cortex-a76" >&2 && exit 1 ;;
    esac
    mkdir -p "$work/$core/proc"
    for name in etc lib usr; do ln -sfn "$root/$name" "$work/$core/$name"; done

    # onnxruntime reads this to choose its kernels, and crashes on an x86 one.
    for number in $(seq 0 $(($(nproc --all) - 1))); do
        printf 'processor\t: %s\nFeatures\t: fp asimd evtstrm crc32 cpuid%s\n' "$number" "$features"
        printf 'CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n'
        printf 'CPU part\t: %s\nCPU revision\t: 0\n\n' "$part"
    done >"$work/$core/proc/cpuinfo"

    # `profile` starts more interpreters through sys.executable, so that must be this wrapper.
    cat >"$work/$core/python" <<WRAPPER
#!/bin/sh
export PYTHONHOME="$root/usr" PYTHONPATH="$work/site"
exec qemu-aarch64 -cpu $core -L "$work/$core" -0 "$work/$core/python" "$root/usr/bin/python3.11" "\$@"
WRAPPER
    chmod +x "$work/$core/python"
done

if [ ! -e "$root/usr/bin/python3.11" ]; then
    mkdir -p "$work/apt/lists/partial" "$work/apt/archives/partial"
    : >"$work/apt/status"
    for action in update "install --yes --download-only --no-install-recommends python3.11 libstdc++6"; do
        # shellcheck disable=SC2086
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
            -o Dir::State="$work/apt" -o Dir::State::status="$work/apt/status" \
            -o Dir::Cache="$work/apt" $action
    done
    for package in "$work"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
fi

rm -rf "$work/site"
"$here/fetch-wheels.sh" "$work/wheels"
for wheel in "$work"/wheels/*.whl; do python3 -m zipfile --extract "$wheel" "$work/site"; done
