
# shellcheck shell=bash
_moorline_with_tasks() {
    local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} verbs="VERBS" task
    if [[ $word == -* ]] || [[ $before != --continue && " $verbs " != *" $before "* ]]; then
        _moorline "$@"
        return
    fi
    COMPREPLY=()
    while read -r task; do
        [[ $task == "$word"* ]] && COMPREPLY+=("$task")
    done < <("${COMP_WORDS[0]}" completions bash --tasks 2>/dev/null)
}

complete -F _moorline_with_tasks -o bashdefault -o default moorline
