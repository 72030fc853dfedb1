# shellcheck shell=bash
# What the scripts in tools/ share. They work from the root of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

# install_packages PACKAGE...: installs those that are missing, where there is apt.
install_packages() {
  command -v apt-get >/dev/null || return 0
  local missing=() as_root=() package present
  # A package that a release has renamed still provides its old name.
  present=$(dpkg-query --show --showformat='${db:Status-Status} ${Package}, ${Provides},\n' |
    grep '^installed ')
  for package in "$@"; do
    [[ $present == *" $package"[,\ ]* ]] || missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    if ! command -v sudo >/dev/null; then
      echo "Missing packages, and no sudo. As root: apt-get install ${missing[*]}" >&2
      return 1
    fi
    as_root=(sudo)
  fi
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --yes --no-install-recommends "${missing[@]}"
}

# install_project_packages [LIST]: a "?" marks a package that not every release has.
# shellcheck disable=SC2120
install_project_packages() {
  local list=${1:-tools/packages.txt} packages package
  mapfile -t packages < <(grep -Ev '^([#?]|$)' "$list")
  install_packages "${packages[@]}"
  mapfile -t packages < <(sed -n 's/^?//p' "$list")
  for package in "${packages[@]}"; do
    if apt-cache show "$package" 2>/dev/null | grep '^Package:' >/dev/null; then
      install_packages "$package"
    fi
  done
}

# Installs conda-forge's rdma-core 65 into build/, so that the tests meet a second release. Those
# tests skip on a machine without micromamba, but not in CI.
install_rdma_core_65() {
  local prefix=$PWD/build/rdma-core-65
  [[ ! -e $prefix/lib/libibverbs.so.1 ]] || return 0
  if command -v micromamba >/dev/null; then
    echo "Installing rdma-core 65"
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
      rdma-core=65 && return 0
  fi
  echo "rdma-core 65 is not installed; that takes micromamba and conda-forge." >&2
  [[ ${CI:-} != true ]]
}

# configure DIRECTORY [CMAKE_OPTION...]
configure() {
  local directory=$1 options=()
  shift
  if [[ ! -e $directory/CMakeCache.txt ]]; then
    options+=(-G Ninja)
    if command -v ccache >/dev/null; then options+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  fi
  cmake -S . -B "$directory" --log-level=WARNING "${options[@]}" "$@"
}

# compile DIRECTORY [TARGET...]
compile() {
  local directory=$1
  shift
  cmake --build "$directory" --parallel "$(nproc)" --target "${@:-all}"
}
