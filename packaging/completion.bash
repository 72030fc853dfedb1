# shellcheck shell=bash
# Bash completion for softhca. Commands and options come from --help, and names from `status`.

# _softhca_offer WORD...: those that continue the word at the cursor. They are never expanded.
_softhca_offer() {
  local word
  for word in "$@"; do
    [[ $word != "$current"* ]] || COMPREPLY+=("$word")
  done
}

_softhca_files() {
  compopt -o filenames 2>/dev/null
  mapfile -t COMPREPLY < <(compgen -f -- "$current")
}

# _softhca_value OPTION
_softhca_value() {
  local words=()
  case $1 in
    --config | --capture | --report | --trace | --suppressions) _softhca_files ;;
    --adapter) IFS=', ' read -ra words < <(sed -n 's/^Adapter models: //p' <<<"$help") ;;
    --devices | --no-access) mapfile -t words < <(_softhca_names model | sed 's|.*/||' | sort -u) ;;
    --host) mapfile -t words < <(_softhca_names address) ;;
    *) IFS='|' read -ra words < <(sed -En "s/^ +$1 ([a-z]+(\|[a-z]+)+).*/\1/p" <<<"$help") ;;
  esac
  _softhca_offer "${words[@]}"
}

# _softhca_names KEY: of whatever has this key after its name in the status.
_softhca_names() {
  "$program" status --json 2>/dev/null | tr -d ' \n' |
    grep -Eo '"name":"[a-z0-9_/-]+","'"$1"'"' | cut -d '"' -f 4
}

_softhca() {
  local program=$1 current=${COMP_WORDS[COMP_CWORD]} help words=() at word
  COMPREPLY=()
  if ((COMP_CWORD == 1)); then
    mapfile -t words < <("$program" --help | sed -En '/^Subcommands/,/^$/s/^  ([a-z]+) .*/\1/p')
    _softhca_offer "${words[@]}" --help --version
    return
  fi

  local command=${COMP_WORDS[1]}
  help=$("$program" "$command" --help 2>/dev/null) || return
  for ((at = 2; at < COMP_CWORD; at++)); do
    word=${COMP_WORDS[at]}
    if [[ $command == run && $word == -- ]]; then
      if declare -F _command_offset >/dev/null; then
        _command_offset $((at + 1))
      elif ((COMP_CWORD == at + 1)); then
        mapfile -t COMPREPLY < <(compgen -c -- "$current")
      else
        _softhca_files
      fi
      return
    fi
  done

  word=${COMP_WORDS[COMP_CWORD - 1]}
  if [[ $current == -* ]]; then
    mapfile -t words < <(grep -E '^  -' <<<"$help" | cut -c 1-24 | grep -Eo -- '--[a-z-]+')
    _softhca_offer "${words[@]}"
  elif [[ $word =~ ^--[a-z-]+$ ]] && grep -Eq -- "^  $word [^ []" <<<"$help"; then
    _softhca_value "$word"
  elif [[ $command == run ]]; then
    mapfile -t COMPREPLY < <(compgen -c -- "$current")
  elif [[ $command == port && ${COMP_WORDS[COMP_CWORD - 2]} == : ]]; then
    _softhca_offer down up
  elif [[ $command == port || $command/$COMP_CWORD == pkey/2 ]]; then
    mapfile -t words < <(_softhca_names model)
    _softhca_offer "${words[@]/%/:}"
    compopt -o nospace 2>/dev/null
  elif [[ $command == vfs ]] && ((COMP_CWORD == 2)); then
    mapfile -t words < <(_softhca_names model)
    _softhca_offer "${words[@]}"
  elif [[ $command == host ]] && ((COMP_CWORD == 2)); then
    mapfile -t words < <(_softhca_names address)
    _softhca_offer "${words[@]}"
  elif [[ $command == host ]] && ((COMP_CWORD == 3)); then
    _softhca_offer crash freeze resume boot
  elif [[ $command == fault ]] && ((COMP_CWORD == 2)); then
    _softhca_offer add list clear
  fi
}

complete -F _softhca softhca
