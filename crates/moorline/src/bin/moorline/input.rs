//! A prompt or message from the arguments, the files that they name, and stdin. It is checked before anything is opened.

use std::{
    fs::File,
    io::{self, IsTerminal},
    path::PathBuf,
};

use moorline_backend::UserMessage;

use crate::exit::Failure;

pub(crate) const UNREAD_NOTICE: &str = "there is data on standard input, which the agent does not get; add `--attach -` to give it that";

/// `what` names it in an error.
pub(crate) fn words(what: &str, argument: &str) -> Result<String, Failure> {
    let text = moorline::argument_or_piped(argument, io::stdin())?;
    if text.trim().is_empty() {
        Err(Failure::usage(format_args!("{what} is empty")))
    } else {
        Ok(text)
    }
}

pub(crate) struct Input {
    pub(crate) message: UserMessage,
    has_read_stdin: bool,
}

impl Input {
    pub(crate) fn read(
        what: &str,
        argument: &str,
        attachments: &[PathBuf],
    ) -> Result<Self, Failure> {
        let is_stdin =
            |path: &&PathBuf| ["-", "/dev/stdin"].iter().any(|name| path.as_os_str() == *name);
        let readers = attachments.iter().filter(is_stdin).count() + usize::from(argument == "-");
        if readers > 1 {
            return Err(Failure::usage(
                "`-` is given twice, but standard input can be read only once",
            ));
        }
        let mut message = UserMessage::new(words(what, argument)?);
        for path in attachments {
            let name = path.to_string_lossy();
            message = match File::open(path) {
                _ if is_stdin(&path) => moorline::attach(message, "standard input", io::stdin())?,
                Ok(file) => moorline::attach(message, &name, file)?,
                Err(error) => {
                    return Err(Failure::usage(format_args!("cannot read {name}: {error}")));
                }
            };
        }
        Ok(Self { message, has_read_stdin: readers > 0 })
    }

    /// Whether a pipe or a file holds data that was probably meant for the agent. Nothing is read.
    pub(crate) fn leaves_data(&self) -> bool {
        let stdin = io::stdin();
        !self.has_read_stdin
            && !stdin.is_terminal()
            && rustix::io::ioctl_fionread(&stdin).is_ok_and(|bytes| bytes > 0)
    }
}
