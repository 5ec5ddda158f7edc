//! The scenarios that every backend must pass, as one table. Each cell is the test `agents::table::ROW::COLUMN`.

mod mock;
mod seam;

use super::{Agent, confinement, gateway, guards, host_tools, questions};

/// A row has a `seam` case of the conformance suite for every column, if the seam can express it. Then come the steps for
/// the `real` backends, through the command or an engine, and those for the `mock`, or the reason why it has none.
macro_rules! table {
    (columns $columns:tt $($row:ident { $(seam: $case:path,)? real: $real:tt, mock: $mock:tt, })*) => {
        $(mod $row {
            use super::*;

            table!(@real $columns [$($case)?] $real);
            table!(@mock [$($case)?] $mock);
        })*

        /// Each row, and what the manual says of the mock there.
        const ROWS: &[(&str, &str)] = &[$((stringify!($row), table!(@shown $mock))),*];
        const COLUMNS: &[&str] = table!(@names $columns);
    };
    (@real [$($column:ident $agent:ident),*] $case:tt $steps:tt) => {
        $(table!(@cell $column $agent $case $steps);)*
    };
    (@cell $column:ident $agent:ident [$($case:path)?] [$($step:path),*]) => {
        #[test]
        fn $column() {
            $(seam::on_agent(Agent::$agent, $case);)?
            $($step(Agent::$agent);)*
        }
    };
    (@mock [$($case:path)?] [$($step:path),*]) => {
        #[test]
        fn mock() {
            $(seam::on_mock($case);)?
            $($step();)*
        }
    };
    (@mock [] $why_not:literal) => {};
    (@shown $why_not:literal) => { $why_not };
    (@shown $steps:tt) => { "yes" };
    (@names [$($column:ident $agent:ident),*]) => { &[$(stringify!($column)),*] };
}

table! {
    columns [http Http, claude Claude, codex Codex, gemini Gemini, gemini_acp Acp, opencode Opencode, claude_acp ClaudeAcp]

    rule {
        seam: seam::rule,
        real: [guards::a_rule_denies],
        mock: [],
    }
    hook {
        seam: seam::hook,
        real: [guards::hooks_run_before_and_after],
        mock: [],
    }
    callback {
        seam: seam::callback,
        real: [],
        mock: [],
    }
    host_tool {
        seam: seam::host_tool,
        real: [host_tools::a_host_tool_follows_the_rules_and_never_runs_twice],
        mock: [],
    }
    approval_across_kill_9 {
        seam: seam::approval,
        real: [guards::an_approval_given_after_a_kill_runs_the_call_once, guards::a_denial_given_after_a_kill_has_its_reason],
        mock: [mock::an_approval_given_after_a_kill_runs_the_call_once],
    }
    question_across_kill_9 {
        seam: seam::question,
        real: [questions::an_answer_given_after_a_kill_reaches_the_model],
        mock: [mock::an_answer_given_after_a_kill_is_the_result],
    }
    confined {
        real: [confinement::a_strict_sandbox_holds_and_work_can_be_committed],
        mock: [mock::nothing_outside_the_folder_is_changed],
    }
    hidden_key {
        real: [gateway::the_key_reaches_the_provider_alone],
        mock: "does not apply: it takes no key and starts no process",
    }
    exact_cost {
        real: [gateway::a_job_costs_the_same_whole_or_resumed],
        mock: [mock::a_job_costs_the_same_whole_or_resumed],
    }
}

#[test]
fn the_manual_shows_this_table() {
    let mut table = format!("| | `mock` | `{}` |\n", COLUMNS.join("` | `"));
    table += &format!("|---|---|{}\n", "---|".repeat(COLUMNS.len()));
    for (row, mock) in ROWS {
        table += &format!("| `{row}` | {mock} |{}\n", " yes |".repeat(COLUMNS.len()));
    }
    let manual = include_str!("../../../../docs/testing.md");
    assert!(manual.contains(&format!("\n\n{table}\n")), "docs/testing.md must have:\n{table}");
}
