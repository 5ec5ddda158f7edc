_moorline_tasks() {
    local -a tasks
    tasks=(${(f)"$(moorline completions zsh --tasks 2>/dev/null)"})
    _describe -V task tasks
}
