# Sourced by the scripts beside it. Brings .venv up to date with uv.lock, and needs only a shell and some Python.
# Sets $root. With $needs_compiler set, it adds the CUDA compiler. Everything it prints goes to stderr.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

find_uv() {
    command -v uv && return
    local own="$root/.tools/bin/uv"
    if [ ! -x "$own" ]; then
        echo "Installing uv into $root/.tools" >&2
        python3 -m pip install --quiet --upgrade --target "$root/.tools" uv >&2 ||
            curl -LsSf https://astral.sh/uv/install.sh | env UV_UNMANAGED_INSTALL="$root/.tools/bin" sh >&2
    fi
    [ -x "$own" ] || { echo "Could not install uv. See https://docs.astral.sh/uv/ and run this again." >&2; return 1; }
    echo "$own"
}

# uv cannot see a pyenv version that is not selected. With nothing installed, uv downloads the version named last.
find_python() {
    local candidate
    for candidate in "$root"/{.venv,.tools/python}/bin/python python3 python3.12 python3.13 \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python; do
        "$candidate" -c 'import sys; assert sys.version_info >= (3, 12); print(sys.executable)' 2>/dev/null && return
    done
    echo 3.12
}

# CUDA 13 needs driver 580 and compute capability 7.5. An nvidia-smi too old to report the capability gets CUDA 12.
find_cuda_extra() {
    command -v nvidia-smi >/dev/null || return 0
    timeout 30 nvidia-smi -L 2>/dev/null | grep '^GPU ' >/dev/null || return 0
    { timeout 30 nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null || echo 0,0; } |
        awk -F, '$1 + 0 < 580 || $2 + 0 < 7.5 { old = 1 } END { print old ? "cuda12" : "cuda13" }'
}

uv=$(find_uv)
cuda=$(find_cuda_extra)
[ -d "$root/.venv" ] || echo "Installing the project into $root/.venv${cuda:+, with the $cuda wheels}" >&2
UV_PROJECT_ENVIRONMENT="$root/.venv" "$uv" sync --quiet --frozen --inexact --compile-bytecode --project "$root" \
    --python "$(find_python)" --extra lanes --extra slurm --extra modal ${cuda:+--extra "$cuda"} >&2

# The CUDA wheels include the compiler. Without a card it goes where only `check` looks, as JAX complains of it as it starts.
if [ -n "${needs_compiler:-}" ] && [ -z "$cuda" ]; then
    wanted=$("$uv" export --quiet --frozen --no-hashes --extra check --project "$root" --python "$root/.venv/bin/python" |
        grep -E '^(jax-cuda13-|nvidia-cuda-nvcc|nvidia-nvvm)')
    compiler="$root/.venv/cuda-compiler"
    if [ "$wanted" != "$(cat "$compiler/installed" 2>/dev/null)" ]; then
        echo "Installing the CUDA compiler into $compiler" >&2
        rm -rf "$compiler"
        "$uv" pip install --quiet --no-deps --python "$root/.venv/bin/python" --target "$compiler" -r - <<<"$wanted" >&2
        echo "$wanted" >"$compiler/installed"
    fi
fi
