//! `grep PATTERN DIR` prints the number of matching lines.
#![allow(clippy::print_stdout)]

use moorline_search::{Cancel, ContentSearch, Scope};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [pattern, folder] = &arguments[..] else { return Err("usage: grep PATTERN DIR".into()) };
    let totals = ContentSearch::new(pattern).run(&Scope::new(folder)?, &Cancel::new(), drop)?;
    println!("{}", totals.lines);
    Ok(())
}
