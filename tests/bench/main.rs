//! The benchmarks: each runs ours and its peers in the same run, and prints medians and ratios as Markdown.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::print_stdout)]

mod agents;
mod cluster;
mod endpoint;
mod gateway;
mod growth;
mod later_turn;
mod load;
mod long;
mod measure;
mod servers;
mod trees;

const BENCHMARKS: &[(&str, fn())] = &[
    ("turn", agents::one_turn),
    ("steps", agents::steps),
    ("waiter", agents::second_waiter),
    ("flow", agents::flow_steps),
    ("later", later_turn::run),
    ("growth", growth::run),
    ("context", long::context),
    ("resume", long::resume),
    ("inbox", long::inbox),
    ("fake", servers::fake_provider),
    ("serve", servers::a2a),
    ("gateway", gateway::first_byte),
    ("rewind", trees::rewind),
    ("isolate", trees::isolate),
    ("search", trees::search),
    ("cluster", cluster::run),
];

fn main() {
    let asked: Vec<_> = std::env::args().skip(1).collect();
    let known: Vec<_> = BENCHMARKS.iter().map(|(name, _)| *name).collect();
    assert!(asked.iter().all(|name| known.contains(&&**name)), "the benchmarks are {known:?}");
    println!("| Work | Moorline | Beside | Ratio |\n|---|---|---|---|");
    for (_, run) in BENCHMARKS
        .iter()
        .filter(|(name, _)| asked.is_empty() || asked.iter().any(|asked| asked == name))
    {
        run();
    }
}
