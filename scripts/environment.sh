# Sourced by the other scripts. `prepare EXTRA` installs the project with that extra, into the active virtual
# environment or else into .venv, and sets $python. It installs again only when the requirements change.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

prepare() {
    local pins=()
    if [ -n "${VIRTUAL_ENV:-}" ]; then
        python=$VIRTUAL_ENV/bin/python
    elif [ -n "${CONDA_PREFIX:-}" ] && [ "${CONDA_DEFAULT_ENV:-base}" != base ]; then
        python=$CONDA_PREFIX/bin/python
    else
        python=$root/.venv/bin/python
        pins=(--constraint "$root/constraints.txt")
        [ -x "$python" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
    fi
    local stamp wanted
    stamp=$(dirname "$python")/../.flop-analyzer-$1
    wanted="$root $(cat "$root/setup.cfg" "$root/constraints.txt" | cksum)"
    if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ] || [ ! -x "$(dirname "$python")/flop-analyzer" ]; then
        echo "Installing flop-analyzer[$1] with $python; the first time, this takes a few minutes." >&2
        "$python" -m pip --version >/dev/null 2>&1 || "$python" -m ensurepip >&2
        "$python" -m pip install --quiet ${pins[@]+"${pins[@]}"} --editable "$root[$1]" >&2
        echo "$wanted" >"$stamp"
    fi
    PATH=$(dirname "$python"):$PATH
}
