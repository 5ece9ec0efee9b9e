"""Tab completion for bash, through Hydra's flag: eval "$(hydratron -sc install=bash)".

Hydra's own script does not know of subcommands, and looks for its decorator in train.py.
"""

import os
import re
from collections.abc import Sequence

SCRIPT = r"""
_hydratron_complete() {
    local line=${COMP_LINE:0:COMP_POINT} words program
    read -ra words <<< "$line"
    if [[ ${words[0]##*/} == hydratron ]]; then
        program=("${words[0]}")
    elif [[ ${words[1]##*/} == train.py && $line == *train.py\ * ]] && grep -qs hydratron "${words[1]}"; then
        program=("${words[@]:0:2}")
    else
        return
    fi
    # bash replaces only what follows the last "=" or ":".
    local word=${line##* }
    local kept=${word%"${word##*[=:]}"}
    mapfile -t COMPREPLY < <(COMP_LINE=$line "${program[@]}" -sc query=bash 2> /dev/null | grep -oE '\S+')
    COMPREPLY=("${COMPREPLY[@]#"$kept"}")
    if [[ ${#COMPREPLY[@]} == 1 && $COMPREPLY == *[=./] ]]; then compopt -o nospace 2> /dev/null; fi
    return 0
}
complete -o default -F _hydratron_complete hydratron python python3
"""


def answer(arguments: Sequence[str]) -> bool:
    """Deal with `-sc install=bash`, and put a query's line into the form that Hydra reads."""
    if not {"-sc", "--shell-completion"} & set(arguments):
        return False
    if "install=bash" in arguments or "uninstall=bash" in arguments:
        print(SCRIPT if "install=bash" in arguments else "complete -r hydratron python python3")
        return True
    line = re.sub(r"^\s*(\S*python\S*\s+\S+|\S+\s+\S+)\s*", "", os.environ.get("COMP_LINE", ""))
    if folder := re.search(r"(?:--config-dir|-cd)[= ](\S+) ", line):  # Hydra's query would ignore it
        line = f"hydra.searchpath=[file://{os.path.abspath(folder[1])}] " + line.replace(folder[0], "")  # noqa: PTH100
    os.environ["COMP_LINE"] = "hydratron " + re.sub(r"(?<!\S)--(gpu|top)\S*( +[^\s=]+(?!\S))?", "", line)
    return False
