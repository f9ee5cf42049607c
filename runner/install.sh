#!/bin/sh
# What `make setup` runs: it installs the pinned packages, and the clipstudy library, into .venv.
#
#     sh runner/install.sh [CUDA]
#
# CUDA names another build of torch, such as cpu or cu126. It is remembered for the next time. See docs/install.md.
set -eu

root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv
python=$venv/bin/python

fail() {
    printf 'error: %s\n' "$1" >&2
    exit 1
}

# Succeed if the pinned packages have wheels for the interpreter $1. Keep this equal to requires-python in
# pyproject.toml. torchvision refuses Python 3.14.1, and not every package has a wheel for a free-threaded Python.
fits() {
    "$1" -c '
import sys, sysconfig
version = tuple(sys.version_info[:3])
supported = (3, 11) <= version < (3, 15) and version != (3, 14, 1)
sys.exit(not supported or bool(sysconfig.get_config_var("Py_GIL_DISABLED")))' </dev/null >/dev/null 2>&1
}

# Set `found` to the first interpreter on the PATH that fits and that can make a virtual environment with pip.
find_python() {
    without_venv=
    IFS=:
    for folder in $PATH; do
        for name in python3 python3.14 python3.13 python3.12 python3.11; do
            found=${folder:-.}/$name
            fits "$found" || continue
            if "$found" -c 'import ensurepip, venv' 2>/dev/null; then
                unset IFS
                return
            fi
            without_venv=${without_venv:-$found}
        done
    done

    if [ -n "$without_venv" ]; then
        # Debian and Ubuntu ship this part of Python as a separate package.
        package=$("$without_venv" -c 'import sys; print("python%d.%d-venv" % sys.version_info[:2])')
        fail "$without_venv cannot make a virtual environment, because python3-venv is missing.
On Debian or Ubuntu, run \`sudo apt install $package\`. Then run make again."
    fi
    fail "clipstudy needs Python 3.11 to 3.14 (but not 3.14.1), and there is none on the PATH.
Install Python 3.13, for example from python.org or with \`brew install python@3.13\`, \`uv python install 3.13\`
or \`conda install python=3.13\`. Then run make again. Your python3 can stay as it is."
}

# Keep a .venv that works. Make a new one if its Python has gone, has been upgraded, or does not fit.
installed_build=$(cat "$venv/.torch-build" 2>/dev/null || true)
build=${1:-$installed_build}
if ! { fits "$python" && "$python" -c 'import pip' 2>/dev/null; }; then
    find_python
    echo "making $venv with $found"
    "$found" -m venv --clear --upgrade-deps "$venv"
fi
rm -f "$venv/.installed" # until everything below has succeeded

if [ -n "$build" ]; then
    # All builds of torch have the same version number, so pip would keep the one that is there.
    [ "$build" = "$installed_build" ] || "$python" -m pip uninstall --quiet --yes torch torchvision
    "$python" -m pip install --index-url "https://download.pytorch.org/whl/$build" $(grep ^torch "$root/requirements.txt")
    echo "$build" >"$venv/.torch-build"
fi
"$python" -m pip install -r "$root/requirements.txt"
# An editable install points at this folder, so an edit of the library takes effect at once.
"$python" -m pip install --no-deps --editable "$root"
touch "$venv/.installed"
