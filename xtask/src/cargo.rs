//! Runs commands so that nothing they start outlives xtask, whether it ends, gets Ctrl-C or is killed.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use moorline_process::Command;

pub(crate) fn root() -> PathBuf {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask).to_owned()
}

pub(crate) fn target_dir() -> Result<PathBuf> {
    let metadata: serde_json::Value =
        serde_json::from_str(&cargo("metadata --no-deps --format-version 1").output()?)?;
    Ok(metadata["target_directory"].as_str().context("cargo names no target folder")?.into())
}

pub(crate) struct Step {
    words: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
}

/// A cargo command, from arguments that hold no spaces.
pub(crate) fn cargo(arguments: &str) -> Step {
    Step::new(env::var_os("CARGO").unwrap_or("cargo".into())).args(arguments.split(' '))
}

impl Step {
    pub(crate) fn new(program: impl Into<OsString>) -> Self {
        // What `cargo run` says about xtask itself would make build scripts that watch those variables run again.
        let about_xtask =
            |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
        let variables =
            env::vars_os().filter(|(name, _)| !name.to_str().is_some_and(about_xtask)).collect();
        Self { words: vec![program.into()], variables }
    }

    pub(crate) fn args(mut self, arguments: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.words.extend(arguments.into_iter().map(Into::into));
        self
    }

    pub(crate) fn env(mut self, name: &str, value: impl Into<OsString>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    /// Shows the output as it comes.
    pub(crate) fn run(self) -> Result<()> {
        eprintln!("$ {}", self.words.join(" ".as_ref()).display());
        self.copy_output("exec \"$@\" 2>&1", &mut tokio::io::stdout())
    }

    /// Returns standard output.
    pub(crate) fn output(self) -> Result<String> {
        let mut output = Vec::new();
        self.copy_output("exec \"$@\"", &mut output)?;
        Ok(String::from_utf8(output)?)
    }

    fn copy_output(
        self,
        script: &str,
        sink: &mut (impl tokio::io::AsyncWrite + Unpin),
    ) -> Result<()> {
        let command =
            Command::new("sh").args(["-c", script, "sh"]).args(&self.words).envs(self.variables);
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            let mut child = command.current_dir(root()).spawn()?;
            drop(child.take_stdin());
            tokio::io::copy(&mut child.take_stdout().context("the child has no output")?, sink)
                .await?;
            let status = child.wait().await?;
            let words = self.words.join(" ".as_ref());
            ensure!(
                status.success(),
                "`{}` ended with {status}\n{}",
                words.display(),
                child.stderr_tail()
            );
            Ok(())
        })
    }
}
