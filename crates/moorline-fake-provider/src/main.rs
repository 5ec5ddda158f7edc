//! Serves a script file until the process is stopped.

use std::error::Error;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use moorline_fake_provider::{Builder, FakeProvider, Script};

/// A strict, scriptable model provider on loopback. Its first line of output is its URL.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The script, or a recording to replay
    #[arg(long, value_name = "FILE", required_unless_present = "record")]
    script: Option<PathBuf>,
    /// The port to listen on [default: a free one]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Accept the requests that real providers refuse
    #[arg(long)]
    lenient: bool,
    /// Answer 401 to requests without this key
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// How many requests `GET /__fake/requests` remembers
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    keep_requests: usize,
    /// How long a closed gate holds a reply before answering 500
    #[arg(long, value_name = "SECONDS", default_value_t = 600)]
    gate_timeout: u32,
    /// Forward model requests to --upstream and save the replies in this new file
    #[arg(long, value_name = "FILE", requires = "upstream", conflicts_with = "script")]
    record: Option<PathBuf>,
    /// The origin of the provider to record
    #[arg(long, value_name = "URL", requires = "record")]
    upstream: Option<String>,
}

fn configure(arguments: Arguments) -> Result<Builder, Box<dyn Error>> {
    let mut builder = FakeProvider::builder()
        .port(arguments.port.unwrap_or(0))
        .on_mismatch(report)
        .keep_requests(arguments.keep_requests)
        .timeout(Duration::from_secs(arguments.gate_timeout.into()));
    if let Some(path) = arguments.script {
        builder = builder.script(Script::load(path)?);
    }
    if let Some((file, upstream)) = arguments.record.zip(arguments.upstream) {
        builder = builder.record(&upstream, file)?;
    }
    if let Some(key) = arguments.api_key {
        builder = builder.api_key(key);
    }
    Ok(if arguments.lenient { builder.lenient() } else { builder })
}

fn report(message: &str) {
    let _ = writeln!(std::io::stderr(), "error: {message}");
}

fn fail(code: u8, message: impl std::fmt::Display) -> ExitCode {
    report(&message.to_string());
    code.into()
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let port = arguments.port.unwrap_or(0);
    let server = match configure(arguments).map(Builder::start) {
        Ok(Ok(server)) => server,
        Ok(Err(error)) => return fail(1, format!("cannot listen on 127.0.0.1:{port}: {error}")),
        Err(error) => return fail(2, error),
    };
    // A caller that chose the port may well have closed this pipe.
    let _ = writeln!(std::io::stdout(), "{}", server.url());
    loop {
        std::thread::park();
    }
}
