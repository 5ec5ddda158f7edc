//! What the command says about itself: man pages and the schema of its output.

use std::{fs, io, path::Path};

use clap::{Command, CommandFactory};
use clap_mangen::{
    Man,
    roff::{Roff, roman},
};
use moorline_protocol::{ManPage, ManPages};
use serde::Serialize;

use super::VerbResult;
use crate::{
    args::Cli,
    exit::{Exit, Failure},
    output,
};

pub(super) fn schema(json: bool) -> VerbResult {
    let schema = moorline_protocol::schema();
    if json {
        output::json(&schema);
    } else {
        output::raw(format!("{schema:#}\n"));
    }
    Ok(Exit::Done)
}

pub(super) fn man(into: Option<&Path>, json: bool) -> VerbResult {
    let mut command = Cli::command().disable_help_subcommand(true);
    command.build();
    let Some(folder) = into else {
        return print(&page(&command).map_err(Failure::refused)?, ManPage::new, json);
    };
    let write = |command: &Command| {
        let name = Man::new(command.clone()).get_filename();
        fs::write(folder.join(&name), page(command)?).map(|()| name)
    };
    let pages = [&command].into_iter().chain(command.get_subcommands());
    let names: io::Result<Vec<_>> =
        fs::create_dir_all(folder).and_then(|()| pages.map(write).collect());
    let names = names.map_err(|error| {
        Failure::refused(format_args!("cannot write into {}: {error}", folder.display()))
    })?;
    if json {
        output::json(&ManPages::new(names));
    }
    Ok(Exit::Done)
}

fn page(command: &Command) -> io::Result<Vec<u8>> {
    let man = Man::new(command.clone()).source(concat!("moorline ", env!("CARGO_PKG_VERSION")));
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    // The generated synopsis lists every flag, but not its value.
    let usage = command.clone().render_usage().to_string();
    let usage = usage.trim_start_matches("Usage: ");
    Roff::new().control("SH", ["SYNOPSIS"]).text([roman(usage)]).to_writer(&mut page)?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
        page.extend(include_bytes!("manual.roff"));
    } else {
        page.extend(b".SH \"SEE ALSO\"\n.BR moorline (1)\n");
    }
    Ok(page)
}

pub(super) fn print<T: Serialize>(text: &[u8], wrap: fn(String) -> T, json: bool) -> VerbResult {
    if json {
        output::json(&wrap(String::from_utf8_lossy(text).into()));
    } else {
        output::raw(text);
    }
    Ok(Exit::Done)
}
