//! Tasks as a table, with children under their parent.

use std::{collections::HashMap, io, time::UNIX_EPOCH};

use moorline_protocol::{TaskRow, WaitingFor};
use moorline_store::TaskId;

use super::words::state_style;
use crate::{
    next,
    output::{self, FAINT, STRONG, WARN, excerpt, styled},
};

/// In a pipe, where a line has no end that it must keep to.
const PROMPT_COLUMNS: usize = 50;
/// Deeper tasks are indented no further.
const MAX_INDENTS: usize = 4;

/// A terminal gets short handles. A pipe gets whole ones, and the state as the second word.
pub(crate) fn print(rows: &[TaskRow]) {
    let columns = output::width_of(io::stdout());
    let cells = |row: &TaskRow| {
        let cost = row.total_cost_usd.or(row.cost_usd);
        [
            if columns.is_some() { next::short(row.task) } else { row.task.to_string() },
            row.state.to_string(),
            age(row.created_ms),
            row.backend.as_deref().map_or("-".into(), |backend| excerpt(backend, 12)),
            cost.map_or("-".into(), |usd| format!("${usd:.*}", if usd < 0.995 { 3 } else { 2 })),
        ]
    };
    let table = Vec::from_iter(
        in_family_order(rows).into_iter().map(|(depth, row)| (depth, row, cells(row))),
    );
    let widest = |column: usize| {
        table.iter().map(|(.., cells)| cells[column].chars().count()).max().unwrap_or(0)
    };
    let widths @ [_, states, ages, backends, costs] = [0, 1, 2, 3, 4].map(widest);
    let used = widths.iter().sum::<usize>() + 2 * widths.len();
    let mut workspace = None;
    for (depth, row, [handle, state, age, backend, cost]) in &table {
        let folder = row.workspace.as_deref().map(output::path);
        if columns.is_some()
            && *depth == 0
            && std::mem::replace(&mut workspace, folder.clone()) != folder
        {
            output::line(styled(STRONG, folder.as_deref().unwrap_or_default()));
        }
        let branch = if *depth == 0 {
            String::new()
        } else {
            "  ".repeat(MAX_INDENTS.min(depth - 1)) + "└ "
        };
        let waits = row.waiting_for.map_or("", describe_waiting);
        let room = columns.map_or(PROMPT_COLUMNS, |all| {
            all.saturating_sub(used + branch.chars().count() + waits.len()).max(10)
        });
        output::line(format_args!(
            "{handle}  {}  {}  {backend:backends$}  {cost:>costs$}  {branch}{}{}{}",
            styled(state_style(row.state), format_args!("{state:states$}")),
            styled(FAINT, format_args!("{age:>ages$}")),
            styled(WARN.bold(), waits),
            excerpt(&row.prompt, room),
            folder
                .filter(|_| columns.is_none())
                .map(|folder| format!("  in {folder}"))
                .unwrap_or_default(),
        ));
    }
}

fn describe_waiting(waiting_for: WaitingFor) -> &'static str {
    match waiting_for {
        WaitingFor::Approval => "[needs approval] ",
        WaitingFor::Answer => "[asks you] ",
        _ => "[waits for a limit] ",
    }
}

/// Each row with its depth. One whose parent is not among the rows stands by itself.
fn in_family_order(rows: &[TaskRow]) -> Vec<(usize, &TaskRow)> {
    let places = HashMap::<TaskId, usize>::from_iter(rows.iter().map(|row| row.task).zip(0..));
    let (mut children, mut pending) = (HashMap::<TaskId, Vec<&TaskRow>>::new(), Vec::new());
    for (place, row) in rows.iter().enumerate() {
        // A parent is older, and so further down. That also keeps a loop of parents out.
        match row.parent.filter(|parent| places.get(parent).is_some_and(|&at| at > place)) {
            Some(parent) => children.entry(parent).or_default().push(row),
            None => pending.push((0, row)),
        }
    }
    pending.reverse();
    let mut ordered = Vec::new();
    while let Some((depth, row)) = pending.pop() {
        ordered.push((depth, row));
        pending.extend(
            children.remove(&row.task).into_iter().flatten().map(|child| (depth + 1, child)),
        );
    }
    ordered
}

fn age(since_ms: u64) -> String {
    let seconds =
        UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().saturating_sub(since_ms / 1000);
    let units = [(365 * 86_400, "y"), (86_400, "d"), (3600, "h"), (60, "m")];
    let (size, unit) = units.into_iter().find(|(size, _)| seconds >= *size).unwrap_or((1, "s"));
    format!("{}{unit}", seconds / size)
}
