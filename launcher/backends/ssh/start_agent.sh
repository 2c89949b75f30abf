# Starts the agent on the far machine, and first installs what it lacks. A login shell runs it, with the link on the
# descriptors 8 and 9. bootstrap.py sets the variables that it reads.
#
# Each line for the launcher starts with $mark, since the user's start-up files may print anything.

say() { printf '\n%s %s\n' "$mark" "$*" >&9; }
fail() { say "error $*"; exit 1; }
from_home() { case $1 in /*) printf %s "$1" ;; "~"/* | "~") printf %s "$HOME${1#"~"}" ;; *) printf %s "$HOME/$1" ;; esac; }
# Renames a finished folder, unless another launcher has been quicker.
finish() { mv -T "$1" "$2" 2>/dev/null || [ -d "$2" ]; }

find_uv() {
    for uv in "$(command -v uv)" "$HOME/.local/bin/uv" "$copies/uv/bin/uv"; do
        [ -x "$uv" ] && return
    done
    python3 -m pip install --quiet --target "$work/uv" uv ||
        curl -LsSf https://astral.sh/uv/install.sh | env UV_UNMANAGED_INSTALL="$work/uv/bin" sh
    [ -x "$work/uv/bin/uv" ] && finish "$work/uv" "$copies/uv"
}

build_environment() {
    say "note Installing launch in $folder with uv"
    find_uv || fail "uv is not there, and neither pip nor curl could install it"
    new=$work/environment
    "$uv" venv --quiet --no-project --relocatable --python "$python_version" "$new" ||
        "$uv" venv --quiet --no-project --relocatable --python ">=3.12" "$new" ||
        fail "uv found no Python 3.12 or later"
    printf '%s\n' "$requirements" | "$uv" pip install --quiet --compile-bytecode --python "$new/bin/python" -r - ||
        fail "uv could not install the packages that launch needs"
    # An earlier one stops working when the Python that it was made from is removed.
    [ -x "$environment/bin/python" ] || rm -rf "$environment"
    finish "$new" "$environment" || fail "cannot write to $copies"
}

install() {
    mkdir -p "$copies" && work=$(mktemp -d "$copies/.installing-XXXXXX") || fail "cannot write to $folder"
    trap 'rm -rf "$work"' EXIT
    if [ ! -d "$code" ]; then
        say code
        mkdir "$work/code" && head -c "$(dd bs=1 count=12 <&8 2>/dev/null)" <&8 | tar -xzmof - -C "$work/code" &&
            finish "$work/code" "$code" || fail "cannot unpack launch in $folder"
    fi
    if [ -n "$named" ] && PYTHONPATH=$code "$named" -P -m launcher.backends.installing $extras 2>/dev/null; then
        python=$named
    else
        python=$environment/bin/python
        [ -x "$python" ] || (cd "$work" && build_environment) || exit 1
    fi
    printf %s "$python" >"$work/choice" && mv "$work/choice" "$choice" || fail "cannot write to $folder"
    rm -rf "$work"
}

# The system's profile may have replaced the PATH that sshd and the user's own shell had set.
PATH=$PATH:$LAUNCH_FIRST_PATH
unset LAUNCH_FIRST_PATH
trap 'say "error the site'\''s setup lines failed"' EXIT
set -e
eval "$site_setup"
set +eu
trap - EXIT

named=
if [ -n "$site_python" ]; then
    case $site_python in */*) named=$(from_home "$site_python") ;; *) named=$(command -v "$site_python") ;; esac
    [ -f "$named" ] && [ -x "$named" ] || fail "the site's python is $site_python, and there is no such program"
    PATH=${named%/*}:$PATH
fi
folder=$(from_home "$site_folder")
copies=$folder/launchers
code=$copies/code-$code_digest
environment=$copies/environment-$environment_digest
choice=$code/python-$choice_digest
python=$(cat "$choice" 2>/dev/null)
[ -x "$python" ] || install

export PATH="$PATH:${python%/*}" LAUNCH_OWN_PYTHONPATH="$PYTHONPATH" PYTHONPATH="$code"
say ready
exec "$python" -P -m launcher.control.agent "$folder" <&8 >&9 8<&- 9>&-
