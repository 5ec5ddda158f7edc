//! Completions and man pages, generated from the arguments.

use std::path::PathBuf;

use clap::CommandFactory;

use super::Outcome;
use crate::{
    args::Cli,
    exit::{Exit, Failure},
    output,
};

pub(super) fn completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "moorline", &mut script);
    output::raw(script);
    Ok(Exit::Done)
}

pub(super) fn man(into: Option<PathBuf>) -> Outcome {
    if let Some(folder) = into {
        let written = std::fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder));
        written.map_err(|error| {
            Failure::refused(format_args!("cannot write into {}: {error}", folder.display()))
        })?;
    } else {
        let mut page = Vec::new();
        clap_mangen::Man::new(Cli::command()).render(&mut page).map_err(Failure::refused)?;
        output::raw(page);
    }
    Ok(Exit::Done)
}
