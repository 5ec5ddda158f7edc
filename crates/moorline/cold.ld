/* Moves the code that a plain turn never runs out from between the code that it does. Linux maps 64 KiB around each
   page that is touched, so this decides how much of the executable is resident. A stale name costs only memory. */
SECTIONS {
  .text.cold : {
    /* Servers and protocols */
    *(.text.*moorline_server* .text.*moorline_canary* .text.*moorline_fake_provider* .text.*moorline_mcp*)
    *(.text.*rmcp* .text.*axum* .text.*prometheus* .text.*schemars* .text.*chrono* .text.*postgres*)
    /* Agent CLIs */
    *(.text.*moorline_backend_subprocess* .text.*agent_client_protocol* .text.*serde_with*)
    /* Output schemas */
    *(.text.*jsonschema* .text.*referencing* .text.*num_bigint* .text.*fraction*)
    /* Search, and matching */
    *(.text.*moorline_search* .text.*regex* .text.*regress* .text.*aho_corasick* .text.*globset* .text.*grep_*)
    *(.text.*nucleo* .text.*tree_sitter* .text.ts_* .text.*5tools6search* .text.*inotify* .text.*encoding_rs*)
    /* Checkpoints and rewinds */
    *(.text.*git2* .text.git_* .text.*moorline_checkpoint*scan* .text.*moorline_checkpoint*rewind*)
    *(.text.*moorline_checkpoint*travel* .text.*moorline_checkpoint*diff*)
    /* TLS */
    *(.text.*rustls* .text.*webpki* .text.*4ring* .text.ring_core*)
    /* Configuration files, and the other verbs */
    *(.text.*toml* .text.*jsonc_parser* .text.*serde_path_to_error* .text.*clap_complete* .text.*clap_mangen*)
    *(.text.*indicatif* .text.*verbs*demo* .text.*verbs*serve* .text.*verbs*doctor*)
    /* Generic code with hundreds of instances, of which a turn runs a few */
    *(.text.*serde*private*2de* .text.*serde*private..de*) *(.text.*5slice4sort*) *(.text.*task_tracker*)
    /* Backtraces */
    *(.text.*gimli* .text.*addr2line* .text.*rustc_demangle*)
  }
} INSERT BEFORE .text;
