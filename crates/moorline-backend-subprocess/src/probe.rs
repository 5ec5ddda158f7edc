//! Whether an agent's program is there and new enough.

use std::time::Duration;

use moorline_process::RunOptions;

use crate::SubprocessBackend;

const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

/// What [`SubprocessBackend::probe`] learned. It says nothing of keys or sign-ins.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Probe {
    /// Whether the program could be started.
    pub found: bool,
    /// The version that it printed.
    pub version: Option<String>,
    /// What is wrong and what to install; `None` if the program is usable.
    pub problem: Option<String>,
}

impl Probe {
    /// Whether nothing is known to be wrong.
    pub fn is_usable(&self) -> bool {
        self.problem.is_none()
    }

    pub(crate) async fn of(backend: &SubprocessBackend) -> Self {
        let output = async {
            let command = backend.bare_command()?.envs(&*backend.environment).arg("--version");
            let options = RunOptions::new().timeout(PROBE_TIMEOUT).output_limit(4096);
            command.run(options).await.map_err(|error| backend.explain_spawn(error))
        };
        let output = match output.await {
            Ok(output) => output,
            Err(error) => {
                return Self { found: false, version: None, problem: Some(error.to_string()) };
            }
        };
        let (name, program) = (backend.dialect.name(), backend.dialect.program());
        let version = version_in(&output.stdout.text());
        let problem = program.oldest.and_then(|oldest| match version {
            Some(version) if version >= oldest => None,
            Some(version) => Some(format!(
                "{name} {} is too old, {} or later is needed; {}",
                dotted(version),
                dotted(oldest),
                program.install
            )),
            None => Some(format!("{name} does not tell its version; {}", program.install)),
        });
        Self { found: true, version: version.map(dotted), problem }
    }
}

fn version_in(text: &str) -> Option<[u32; 3]> {
    text.split(|letter: char| !letter.is_ascii_digit() && letter != '.').find_map(|word| {
        let mut parts = word.split('.').map(|part| part.parse().ok());
        Some([parts.next()??, parts.next()??, parts.next()??])
    })
}

fn dotted([major, minor, patch]: [u32; 3]) -> String {
    format!("{major}.{minor}.{patch}")
}
