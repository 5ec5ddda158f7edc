//! Chooses a backend and hands it to the engine.
#![allow(clippy::print_stdout)]

mod engine;
mod tools;

use std::env;

use anyhow::{Result, bail};
use moorline_backend::AgentBackend;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [name, job] = &arguments[..] else {
        bail!("usage: moorline-example-engine mock|http|claude|codex|gemini JOB");
    };
    let round = engine::run(&*backend(name)?, &env::current_dir()?, job).await?;
    println!("passed in round {round}");
    Ok(())
}

fn backend(name: &str) -> Result<Box<dyn AgentBackend>> {
    match name {
        #[cfg(feature = "mock")]
        "mock" => {
            use moorline_backend_mock::{MockBackend, Script};
            use serde_json::json;
            Ok(Box::new(MockBackend::with_scripts([
                Script::text("Done."),
                Script::json(json!({"passed": false, "feedback": "There is no hello.txt."})),
                Script::text("Done now.").write("hello.txt", "hello\n"),
                Script::json(json!({"passed": true, "feedback": ""})),
            ])))
        }
        #[cfg(feature = "http")]
        "http" => {
            use moorline_backend_http::{Endpoint, EndpointSettings, HttpBackend};
            let mut settings = EndpointSettings::default();
            settings.model = env::var("MODEL").ok();
            Ok(Box::new(HttpBackend::new(Endpoint::select(&settings, |name| env::var(name).ok())?)))
        }
        #[cfg(feature = "subprocess")]
        "claude" => Ok(agent(moorline_backend_subprocess::Claude)),
        #[cfg(feature = "subprocess")]
        "codex" => Ok(agent(moorline_backend_subprocess::Codex)),
        #[cfg(feature = "subprocess")]
        "gemini" => Ok(agent(moorline_backend_subprocess::Gemini)),
        _ => bail!("this build has no backend `{name}`"),
    }
}

#[cfg(feature = "subprocess")]
fn agent(dialect: impl moorline_backend_subprocess::dialect::Dialect) -> Box<dyn AgentBackend> {
    let mut backend = moorline_backend_subprocess::SubprocessBackend::new(dialect)
        .with_environment(env::vars_os());
    if let Ok(url) = env::var("MOORLINE_BASE_URL") {
        backend = backend.with_base_url(url);
    }
    if let Ok(key) = env::var("MOORLINE_API_KEY") {
        backend = backend.with_api_key(key);
    }
    Box::new(backend)
}
