
# shellcheck shell=bash
_moorline_with_tasks() {
    local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} verbs="VERBS" task
    # Bash takes --continue=TASK for three words.
    if [[ $word == = ]]; then
        word=
    elif [[ $before == = ]]; then
        before=${COMP_WORDS[COMP_CWORD - 2]}
    fi
    if [[ $word == -* ]] || [[ $before != --continue && " $verbs " != *" $before "* ]]; then
        _moorline "$@"
        return
    fi
    COMPREPLY=()
    while read -r task; do
        # Whole handles all begin alike, so they are offered only once that has been typed.
        [[ $task == "$word"* && ($task != */* || ${#word} -ge 4) ]] && COMPREPLY+=("$task")
    done < <("${COMP_WORDS[0]}" completions bash --tasks 2>/dev/null)
}

complete -F _moorline_with_tasks -o bashdefault -o default moorline
