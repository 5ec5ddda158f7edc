//! `MOORLINE_LOG`: the libraries' spans and events as lines of text.

use std::{io, sync::Arc};

use moorline_backend::Secrets;
use tracing::{Dispatch, level_filters::LevelFilter};
use tracing_subscriber::{EnvFilter, fmt::format::FmtSpan};

use crate::{Environment, Error};

impl Environment {
    /// What `MOORLINE_LOG` asks for, to be set as the program's [`tracing`] dispatcher; `None` if it is not set.
    ///
    /// Each span and event that passes the filter is given to `write_line`, as one line with no control characters and
    /// none of this environment's keys.
    ///
    /// # Errors
    /// If the variable is not a filter.
    pub fn log(
        &self,
        write_line: impl Fn(&str) + Send + Sync + 'static,
    ) -> Result<Option<Dispatch>, Error> {
        let Some(directives) = self.get("MOORLINE_LOG") else { return Ok(None) };
        let invalid = |why: String| {
            Error::Invalid(format!(
                "MOORLINE_LOG is not a filter such as debug or moorline_engine=trace: {why}"
            ))
        };
        if let Some(word) =
            directives.split(',').map(str::trim).find(|word| is_mistaken_level(word))
        {
            return Err(invalid(format!("`{word}` is not a level")));
        }
        let filter = EnvFilter::builder().parse(directives.trim());
        let filter = filter.map_err(|error| invalid(error.to_string()))?;
        let lines = Arc::new(Lines { secrets: self.secrets(), write_line: Box::new(write_line) });
        let subscriber = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_span_events(FmtSpan::NEW | FmtSpan::CLOSE)
            .with_ansi(false)
            .with_writer(lines);
        Ok(Some(subscriber.finish().into()))
    }
}

/// The filter would take a word such as `verbose` for a crate's name, and log nothing.
fn is_mistaken_level(word: &str) -> bool {
    word.chars().all(char::is_alphabetic)
        && word != "moorline"
        && word.parse::<LevelFilter>().is_err()
}

/// Moorline's own crates log no key. This also covers what they are told by others, and other crates' events.
struct Lines {
    secrets: Secrets,
    write_line: Box<dyn Fn(&str) + Send + Sync>,
}

impl io::Write for &Lines {
    /// The formatter writes each event in one piece.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let mut text = String::from_utf8_lossy(event).trim_end().to_owned();
        self.secrets.redact(&mut text);
        let mut line = String::with_capacity(text.len());
        for character in text.chars() {
            if character.is_control() {
                line.extend(character.escape_default());
            } else {
                line.push(character);
            }
        }
        (self.write_line)(&line);
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
