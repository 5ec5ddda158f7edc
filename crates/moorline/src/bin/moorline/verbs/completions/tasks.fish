function __fish_moorline_wants_task
    contains -- (commandline -opc)[-1] VERBS
end
complete -c moorline -n __fish_moorline_wants_task -f -k -a "(moorline completions fish --tasks 2>/dev/null)"
complete -c moorline -n "__fish_seen_subcommand_from spawn chat" -l continue -x -k -a "(moorline completions fish --tasks 2>/dev/null)"
